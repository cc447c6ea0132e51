"""The relay workload as Fabula actors, through the public API."""

from relay_workload import ROLES, build_text

from fabula import Actor, Message


class Hop(Message, frozen=True):
    episode: int
    number: int
    left: int
    text: str


class Finish(Message, frozen=True):
    ends_episode = True

    seen: int


class Relay(Actor):
    initial = ()

    def remember(self, state, message):
        return (*state, message.text) if type(message) in self.acts_on else state

    async def act(self, state, message, context):
        if not message.left:
            return [Finish(len(state))]
        number = message.number + 1
        return [self.sends[0](message.episode, number, message.left - 1, build_text(message.episode, number))]


class Begin(Hop, frozen=True):
    """The first hop, which is the episode's input message."""


# Messages are routed by class, so each role has its own message class. The first role's class opens a turn.
_HOP_TYPES = [type(f"To{role.title()}", (Hop,), {"opens_turn": role == ROLES[0]}) for role in ROLES]
for _index, _role in enumerate(ROLES):
    _attributes = {
        "acts_on": (_HOP_TYPES[_index], *[Begin] * (not _index)),
        "sends": (_HOP_TYPES[(_index + 1) % len(ROLES)], Finish),
    }
    globals()[_role.title()] = type(_role.title(), (Relay,), _attributes)
ACTORS = {role: f"{__name__}:{role.title()}" for role in ROLES}
