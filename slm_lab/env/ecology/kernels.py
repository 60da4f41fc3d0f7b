"""The parts of a step that go creature by creature. They draw nothing: random numbers are arguments.

`creatures` has a record for each slot, and `occupant` [width, height] the slot in each cell, or EMPTY.
"""

import numba
import numpy as np

EMPTY, CRADLE = -1, -2  # a cell with no creature, and one that is kept for a child of this step
HEAVEN = -1  # both coordinates of the dead
_DX, _DY = (0, -1, 1, 0, 0), (0, 0, 0, 1, -1)  # of each move

CREATURE = np.dtype(
    [
        *((name, np.int64) for name in ("life", "generation", "initiator", "partner", "birth", "death", "matured")),
        *((name, np.int64) for name in ("x", "y", "age", "cooldown", "children", "meals", "action")),
        *((name, np.float64) for name in ("health", "initial_health", "reward", "total_reward", "policy_score")),
        ("mature", np.bool_),
    ],
    align=True,
)


@numba.njit(cache=True)
def decode_action(action: int) -> tuple[int, bool, bool]:
    """The move, whether it eats, and whether it mates."""
    return action // 4, action & 2 == 0, action & 1 == 0


@numba.njit(cache=True)
def _occupant_at(occupant: np.ndarray, x: int, y: int) -> int:
    """Off the grid there is neither a creature nor room for one."""
    return occupant[x, y] if 0 <= x < occupant.shape[0] and 0 <= y < occupant.shape[1] else CRADLE


@numba.njit(cache=True)
def move(order: np.ndarray, creatures: np.ndarray, occupant: np.ndarray) -> None:
    for slot in order:
        creature = creatures[slot]
        direction = decode_action(creature.action)[0]
        x, y = creature.x + _DX[direction], creature.y + _DY[direction]
        if _occupant_at(occupant, x, y) == EMPTY:
            occupant[creature.x, creature.y], occupant[x, y] = EMPTY, slot
            creature.x, creature.y = x, y


@numba.njit(cache=True)
def eat(living: np.ndarray, creatures: np.ndarray, food: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns each one's health [2, N], before and after."""
    health = np.empty((2, len(living)))
    for index, slot in enumerate(living):
        creature = creatures[slot]
        health[0, index] = creature.health
        if decode_action(creature.action)[1] and food[creature.x, creature.y]:
            food[creature.x, creature.y] = False
            creature.health = min(creature.health + max(sizes[index], 0.0), 1.0)
            creature.meals += 1
        health[1, index] = creature.health
    return health


@numba.njit(cache=True)
def mate(
    living: np.ndarray, creatures: np.ndarray, occupant: np.ndarray, draws: np.ndarray, cooldown: int
) -> np.ndarray:
    """A row for each child: its initiator's slot, the partner's, and its cell. `draws` [N, 2] is uniform."""
    births, count = np.empty((len(living) // 2, 4), np.int64), 0
    mated = np.zeros(len(creatures), np.bool_)  # a cooldown of 0 would not stop a second mating
    willing, cells = np.empty(4, np.int64), np.empty((8, 2), np.int64)
    for index, slot in enumerate(living):
        creature, found = creatures[slot], 0
        if not (decode_action(creature.action)[2] and creature.mature) or creature.cooldown or mated[slot]:
            continue
        for side in range(1, 5):
            other = _occupant_at(occupant, creature.x + _DX[side], creature.y + _DY[side])
            if other >= 0 and decode_action(creatures[other].action)[2]:
                willing[found], found = other, found + 1
        if not found:
            continue
        other = willing[int(draws[index, 0] * found)]
        partner, found = creatures[other], 0
        if not partner.mature or partner.cooldown or mated[other]:
            continue
        for parent in (creature, partner):  # neighbours have no neighbour in common, so no cell counts twice
            for side in range(1, 5):
                x, y = parent.x + _DX[side], parent.y + _DY[side]
                if _occupant_at(occupant, x, y) == EMPTY:
                    cells[found, 0], cells[found, 1], found = x, y, found + 1
        if not found:
            continue
        x, y = cells[int(draws[index, 1] * found)]
        occupant[x, y], mated[slot], mated[other] = CRADLE, True, True
        for parent in (creature, partner):
            parent.cooldown = cooldown
            parent.children += 1
        births[count, 0], births[count, 1], births[count, 2], births[count, 3] = slot, other, x, y
        count += 1
    for child in range(count):
        occupant[births[child, 2], births[child, 3]] = EMPTY
    return births[:count]


@numba.njit(cache=True)
def divergences(rewards: np.ndarray, log_policy: np.ndarray, temperature: float) -> np.ndarray:
    """KL(softmax(rewards / temperature) ‖ policy) of each row. Both are [N, actions]."""
    found = np.zeros(len(rewards))
    for row in range(len(rewards)):
        best, total = rewards[row].max(), 0.0
        for action in range(rewards.shape[1]):
            logit = (rewards[row, action] - best) / temperature
            if logit > -700:  # or else its term is 0, even where the policy never takes it
                total += np.exp(logit)
                found[row] += np.exp(logit) * (logit - log_policy[row, action])
        found[row] = max(found[row] / total - np.log(total), 0.0)
    return found


@numba.njit(cache=True)
def age(living: np.ndarray, creatures: np.ndarray, rate: float, quadratic: bool) -> np.ndarray:
    """Returns which of them die. The others are a step older."""
    dying = np.zeros(len(living), np.bool_)
    for index, slot in enumerate(living):
        creature = creatures[slot]
        creature.health -= rate * creature.age if quadratic else rate
        creature.cooldown = max(creature.cooldown - 1, 0)
        dying[index] = creature.health <= 0
        creature.age += not dying[index]
    return dying


@numba.njit(cache=True)
def look(slots: np.ndarray, creatures: np.ndarray, occupant: np.ndarray, food: np.ndarray, windows: np.ndarray) -> None:
    """Fill these slots' `windows` [slots, layer, x, y]. One that has just died still sees itself."""
    sight = windows.shape[2] // 2
    for slot in slots:
        creature, window = creatures[slot], windows[slot]
        window[:] = 0
        for x in range(max(creature.x - sight, 0), min(creature.x + sight + 1, food.shape[0])):
            for y in range(max(creature.y - sight, 0), min(creature.y + sight + 1, food.shape[1])):
                window[0, x - creature.x + sight, y - creature.y + sight] = occupant[x, y] >= 0
                window[1, x - creature.x + sight, y - creature.y + sight] = food[x, y]
        window[0, sight, sight] = 1
