"""The grid as text and as a picture. In both, up is up."""

import numpy as np

from slm_lab.env.ecology.world import World

FPS = 20
_SIDE = 480  # pixels, unless the grid has more cells
_GROUND, _FOOD, _YOUNG, _MATURE = (245, 243, 236), (184, 220, 178), (37, 99, 201), (224, 112, 26)


def as_text(world: World) -> str:
    """`B` is a mature creature, `b` any other, `*` food and `_` nothing. A line of figures follows."""
    living = world.creatures[world.living]
    cells = np.where(world.food, "*", "_")
    cells[living["x"], living["y"]] = np.where(living["mature"], "B", "b")
    figures = f"frame {world.frame:,}: {len(living):,} creatures, {np.count_nonzero(world.food):,} food"
    if world.frame and len(living):
        figures += f", generation {living['generation'].mean():.1f}, policy score {world.policy_score:.3f}"
    return "\n".join([*(" ".join(row) for row in cells.T[::-1]), figures])


def as_picture(world: World) -> np.ndarray:
    """RGB bytes [rows, columns, 3]. Food is green. A creature is blue, or orange if mature, and pales with hunger."""
    living, size = world.creatures[world.living], max(_SIDE // max(world.food.shape), 1)
    ground = np.where(world.food[..., None], _FOOD, _GROUND).astype(np.uint8)
    vigour = 0.4 + 0.15 * np.ceil(4 * living["health"][:, None])  # in a few steps, as a GIF has few colours
    discs = ground.copy()
    color = np.where(living["mature"][:, None], _MATURE, _YOUNG)
    discs[living["x"], living["y"]] = vigour * color + (1 - vigour) * _GROUND
    offsets = (np.arange(size) + 0.5) / size - 0.5
    inside = offsets[:, None, None, None] ** 2 + offsets[:, None] ** 2 < 0.2
    pixels = np.where(inside, *(layer.swapaxes(0, 1)[::-1, None, :, None] for layer in (discs, ground)))
    return pixels.reshape(world.food.shape[1] * size, -1, 3)


class Window:
    """Shows pictures on the screen, at `FPS` a second at most."""

    def __init__(self) -> None:
        import pygame

        self._pygame, self._clock = pygame, pygame.time.Clock()
        pygame.display.init()
        pygame.display.set_caption("ecology")

    def show(self, picture: np.ndarray) -> None:
        pygame, columns = self._pygame, picture.swapaxes(0, 1)
        screen = pygame.display.get_surface() or pygame.display.set_mode(columns.shape[:2])
        pygame.surfarray.blit_array(screen, columns)
        pygame.event.pump()
        pygame.display.flip()
        self._clock.tick(FPS)

    def close(self) -> None:
        self._pygame.display.quit()
