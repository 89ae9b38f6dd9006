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

    An adapter's name likewise belongs to one adapter on one base. A replica with another loses only that name.
    One that was given an adapter's folder and serves the bare weights in it, as earlier releases do, claims nothing.
    """

    def __init__(self, replicas: Replicas[Info]) -> None:
        self._replicas = replicas
        self._owners: dict[str, str] = {}  # From a served name to the fingerprint of what answers to it.
        self._withheld: set[tuple[Replica[Info], str]] = set()  # Adapters whose names belong to others.
        self._refused: dict[Replica[Info], ModelMismatch] = {}

    def refusals(self) -> dict[Replica[Info], ModelMismatch]:
        """The replicas that are kept out of use because of their checkpoint, each with the error that says so."""
        self._admitted()
        return self._refused

    def names_of(self, info: Info) -> list[str]:
        """The names for which a replica is used, as of the last call of `refusals` or `replicas_of`."""
        return [name for name, own in _fingerprints(info).items() if self._owners.get(name, own) == own]

    def is_added_adapter(self, model: str) -> bool:
        """Whether the name is that of an adapter, and not a model's own."""
        return any(model in _added_adapters(replica.info) for replica in self._replicas.all if replica.info)

    def replicas_of(self, model: str, speech: bool = False) -> list[Replica[Info]]:
        """The replicas of a model, whether or not they are serving now.

        An empty `model` means the only model there is, or else the only one for the task: transcription if `speech`,
        otherwise generation. If none matches, the result is the replicas that have not yet said what they serve.
        """
        admitted = self._admitted()
        if model:
            found = {replica: info for replica, info in admitted.items() if model in self.names_of(info)}
        else:
            found = {
                replica: info for replica, info in admitted.items() if (info.transcribes if speech else generates(info))
            } or admitted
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
        refused = _ignoring_their_adapter(known)
        claimants = {replica: info for replica, info in known.items() if replica not in refused}
        self._update_owners(claimants)
        refused |= {replica: error for replica, info in claimants.items() if (error := self._conflict(info))}
        for replica in refused.keys() - self._refused.keys():
            if not replica.stopped:
                logger.warning("%s: %s", replica.address, refused[replica].message)
        self._refused = refused
        admitted = {replica: info for replica, info in known.items() if replica not in refused}
        self._report_withheld(admitted)
        return admitted

    def _update_owners(self, claimants: dict[Replica[Info], Info]) -> None:
        claims = [
            (name, fingerprint, replica.stopped)
            for replica, info in claimants.items()
            for name, fingerprint in _fingerprints(info).items()
        ]
        standing = set(claims)
        self._owners = {name: owner for name, owner in self._owners.items() if (name, owner, False) in standing}
        for name, fingerprint, _ in sorted(claims, key=lambda claim: claim[2]):  # Running replicas claim first.
            self._owners.setdefault(name, fingerprint)

    def _report_withheld(self, admitted: dict[Replica[Info], Info]) -> None:
        withheld = {
            (replica, adapter.name)
            for replica, info in admitted.items()
            for adapter in info.adapters
            if not replica.stopped and self._owners[adapter.name] != adapter.fingerprint
        }
        for replica, name in withheld - self._withheld:
            logger.warning("%s: Its adapter %s is not used: other replicas hold another.", replica.address, name)
        self._withheld = withheld

    def _conflict(self, info: Info) -> ModelMismatch | None:
        """The error for a replica that has an own name which belongs to another checkpoint, if it does."""
        added = _added_adapters(info)
        for name in info.served_names:
            if name not in added and (owner := self._owners[name]) != info.model.fingerprint:
                return ModelMismatch(
                    f"It holds another checkpoint ({info.model.name}, fingerprint {info.model.fingerprint[:8]}) than "
                    f"the other replicas of {name} ({owner[:8]}). Give it their model and --revision, or another "
                    "--served-model-name."
                )
        return None


def generates(info: Info) -> bool:
    """Whether a replica answers Generate."""
    return info.also_generates or not info.transcribes


def adapter_of(info: Info, model: str) -> pb.AdapterInfo | None:
    """The adapter with which a replica answers a request for `model`, which may be empty."""
    name = model or info.served_names[0]
    return next((adapter for adapter in info.adapters if adapter.name == name), None)


def _ignoring_their_adapter(known: dict[Replica[Info], Info]) -> dict[Replica[Info], ModelMismatch]:
    """The replicas with no adapter, whose name and folder are those of an adapter that another replica applies."""
    applied = {
        (adapter.name, adapter.root)
        for replica, info in known.items()
        for adapter in info.adapters
        if not replica.stopped
    }
    return {
        replica: ModelMismatch(
            f"It serves {info.model.name} without the adapter that other replicas apply as {name}. Upgrade it."
        )
        for replica, info in known.items()
        for name in info.served_names
        if not info.adapters and (name, info.model.name) in applied
    }


def _added_adapters(info: Info) -> set[str]:
    return {adapter.name for adapter in info.adapters if not adapter.replaces_base}


def _fingerprints(info: Info) -> dict[str, str]:
    of_adapters = {adapter.name: adapter.fingerprint for adapter in info.adapters}
    return dict.fromkeys(info.served_names, info.model.fingerprint) | of_adapters
