// The microphone, as 16-bit samples.

const RATE_HZ = 24_000;
const CHUNK_S = 0.1;
const REFUSALS = {
  NotAllowedError: "This page may not use the microphone. Allow it in the browser's settings for this site.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

const release = (stream) => stream.getTracks().forEach((track) => track.stop());

/** The microphone's stream, once the user allows it. The browser's question may outlast `signal`. */
function permittedStream(signal) {
  if (!navigator.mediaDevices) throw new Error("Browsers give the microphone only to pages on HTTPS or localhost.");
  return new Promise((resolve, reject) => {
    signal.addEventListener("abort", () => reject(signal.reason));
    navigator.mediaDevices.getUserMedia({ audio: true }).then(
      (stream) => (signal.aborted ? release(stream) : resolve(stream)),
      ({ name, message }) => reject(new Error(REFUSALS[name] ?? `The microphone cannot be used: ${message}`)),
    );
  });
}

/** The stream as a node in a new context. Some browsers do not resample a microphone, and so keep their own rate. */
function sourceOf(stream) {
  const context = new AudioContext({ sampleRate: RATE_HZ });
  try {
    return context.createMediaStreamSource(stream);
  } catch {
    context.close();
    return new AudioContext().createMediaStreamSource(stream);
  }
}

function wavHeader(rateHz, numBytes) {
  const sizes = (...numbers) => Uint32Array.from(numbers);
  const format = [Uint16Array.of(1, 1), sizes(rateHz, 2 * rateHz), Uint16Array.of(2, 16)]; // PCM, mono, 16 bits.
  return ["RIFF", sizes(36 + numBytes), "WAVEfmt ", sizes(16), ...format, "data", sizes(numBytes)];
}

/** An open microphone. `chunks` is a stream of Int16Arrays, which ends once it is closed or unplugged. */
export class Microphone {
  #source;
  #queue;
  #recorded = [];
  #unsent = [];

  isOpen = true;
  chunks = new ReadableStream({ start: (queue) => (this.#queue = queue) });

  static async open(signal) {
    const microphone = new Microphone(sourceOf(await permittedStream(signal)));
    await microphone.#listen().catch((error) => {
      microphone.close();
      throw error;
    });
    return microphone;
  }

  constructor(source) {
    this.#source = source;
    this.rateHz = source.context.sampleRate;
  }

  get durationS() {
    return this.#recorded.reduce((sum, chunk) => sum + chunk.length, 0) / this.rateHz;
  }

  /** All that it has heard, as a WAV file. */
  file(name) {
    const data = new Blob(this.#recorded);
    return new File([...wavHeader(this.rateHz, data.size), data], name, { type: "audio/wav" });
  }

  close() {
    if (!this.isOpen) return;
    this.isOpen = false;
    release(this.#source.mediaStream);
    this.#source.context.close();
    this.#flush();
    this.#queue.close();
  }

  async #listen() {
    const { context, mediaStream } = this.#source;
    await context.audioWorklet.addModule(new URL("microphone-worklet.js", import.meta.url));
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const worklet = new AudioWorkletNode(context, "microphone", mono);
    worklet.port.onmessage = ({ data }) => {
      if (this.isOpen && this.#unsent.push(...data) >= CHUNK_S * this.rateHz) this.#flush();
    };
    mediaStream.getAudioTracks()[0].onended = () => this.close();
    this.#source.connect(worklet);
  }

  #flush() {
    const chunk = Int16Array.from(this.#unsent.splice(0), (sample) => 32767 * Math.max(-1, Math.min(sample, 1)));
    this.#recorded.push(chunk);
    this.#queue.enqueue(chunk);
  }
}
