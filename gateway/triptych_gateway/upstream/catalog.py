"""Which replicas serve which model."""

import logging

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest, ModelMismatch, ModelNotFound, quoted
from triptych_common.rpc.replica import Replica
from triptych_common.rpc.replicas import Replicas

logger = logging.getLogger(__name__)

Info = pb.LlmServiceInfoResponse


class ModelCatalog:
    """The map from served model names to the replicas that may answer for them.

    A name belongs to the first checkpoint seen under it, so that one name never gives two models' answers. A replica
    with another checkpoint under that name is refused. The name is released once every replica of its checkpoint has
    shut down or left the list; one that crashed keeps its claim.
    """

    def __init__(self, replicas: Replicas[Info]) -> None:
        self._replicas = replicas
        self._owners: dict[str, str] = {}  # From a served name to its checkpoint's fingerprint.
        self._refused: dict[Replica[Info], ModelMismatch] = {}

    def refusals(self) -> dict[Replica[Info], ModelMismatch]:
        """The replicas that are kept out of use because of their checkpoint, each with the error that says so."""
        self._admitted()
        return self._refused

    def replicas_of(self, model: str, speech: bool = False) -> list[Replica[Info]]:
        """The replicas of a model, whether or not they are serving now.

        An empty `model` means the only model there is, or else the only one for the task: transcription if `speech`,
        otherwise generation. If none matches, the result is the replicas that have not yet said what they serve.
        """
        admitted = self._admitted()
        if model:
            found = {replica: info for replica, info in admitted.items() if model in info.served_names}
        else:
            found = {replica: info for replica, info in admitted.items() if info.transcribes == speech} or admitted
            found = {replica: info for replica, info in found.items() if not replica.stopped} or found
            if len({info.model.fingerprint for info in found.values()}) > 1:
                raise InvalidRequest(f"Set `model` to one of: {', '.join(self._owners)}.", "model")
        unknown = [replica for replica in self._replicas.all if replica.info is None]
        if model and not (found or unknown or self._replicas.unresolved):  # One that is still loading may have it.
            raise ModelNotFound(
                f"The model {quoted(model)} does not exist. Served here: {', '.join(self._owners)}.", "model"
            )
        return list(found) or unknown

    def _admitted(self) -> dict[Replica[Info], Info]:
        """Brings the names' owners and the refusals up to date, and returns the replicas that may be used."""
        known = {replica: replica.info for replica in self._replicas.all if replica.info is not None}
        claims = [
            (name, info.model.fingerprint, replica.stopped)
            for replica, info in known.items()
            for name in info.served_names
        ]
        self._owners = {name: owner for name, owner in self._owners.items() if (name, owner, False) in claims}
        for name, fingerprint, _ in sorted(claims, key=lambda claim: claim[2]):  # Running replicas claim first.
            self._owners.setdefault(name, fingerprint)
        refused = {replica: error for replica, info in known.items() if (error := self._conflict(info))}
        for replica in refused.keys() - self._refused.keys():
            if not replica.stopped:
                logger.warning("%s: %s", replica.address, refused[replica].message)
        self._refused = refused
        return {replica: info for replica, info in known.items() if replica not in refused}

    def _conflict(self, info: Info) -> ModelMismatch | None:
        """The error for a replica that serves a name which belongs to another checkpoint, if it does."""
        for name in info.served_names:
            if (owner := self._owners[name]) != info.model.fingerprint:
                return ModelMismatch(
                    f"It holds another checkpoint ({info.model.name}, fingerprint {info.model.fingerprint[:8]}) than "
                    f"the other replicas of {name} ({owner[:8]}). Give it their model and --revision, or another "
                    "--served-model-name."
                )
        return None
