"""The recurrent net."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from slm_lab.agent.net.base import LayerSettings, Net, Widths
from slm_lab.agent.net.conv import ConvLayers, ImageEncoder
from slm_lab.agent.net.layers import dense_stack
from slm_lab.compute.memory import require_trainable
from slm_lab.compute.step import Batch
from slm_lab.space.observations import StateCodec
from slm_lab.spec.settings import Count

SEQ_LEN = 8


class RecurrentSettings(LayerSettings):
    cell_type: Literal["GRU", "LSTM"] = "GRU"
    """The recurrent cell."""
    conv_hid_layers: ConvLayers = []
    """Convolutions for images, before all else."""
    fc_hid_layers: Widths = [64]
    """The width of each dense layer before the cells."""
    rnn_hidden_size: Annotated[Count, Field(le=32_768)] = 64
    """The width of each cell."""
    rnn_num_layers: Annotated[Count, Field(le=100)] = 1
    """Cells, one above the other."""
    seq_len: Annotated[Count, Field(le=1024)] = SEQ_LEN
    """Steps that a gradient flows back through. With a plain Replay, it is also all that the net remembers."""

    def multiplications(self) -> int:
        return 10**7 if self.conv_hid_layers else 0


class Cell(nn.Module):
    """A GRU or an LSTM, by the equations of `torch.nn`. An LSTM's carry is its output, then its cell state."""

    def __init__(self, net: Net, inputs: int, width: int, lstm: bool) -> None:
        super().__init__()
        self.lstm = lstm
        self.from_input = net.initialized(nn.Linear(inputs, (3 + lstm) * width), gain=1.0)
        self.from_output = net.initialized(nn.Linear(width, (3 + lstm) * width), gain=1.0)

    def forward(self, inputs: Tensor, stored: Tensor, restart: Tensor | None) -> tuple[Tensor, Tensor]:
        """Outputs [N, T, width] and the last carry, from inputs [N, T, ·].

        The carry starts as `stored[:, 0]`, and is set to `stored[:, t]` again wherever `restart[:, t]`.
        """
        carry, outputs = stored[:, 0], []
        for t, given in enumerate(self.from_input(inputs).unbind(1)):
            if t and restart is not None:
                carry = torch.where(restart[:, t, None], stored[:, t], carry)
            output, carry = self._lstm(given, carry) if self.lstm else self._gru(given, carry)
            outputs.append(output)
        return torch.stack(outputs, 1), carry

    def _gru(self, given: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        (reset, keep, new), (own_reset, own_keep, own_new) = given.chunk(3, 1), self.from_output(carry).chunk(3, 1)
        candidate = (new + (reset + own_reset).sigmoid() * own_new).tanh()
        output = candidate + (keep + own_keep).sigmoid() * (carry - candidate)
        return output, output

    def _lstm(self, given: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        output, cell = carry.chunk(2, 1)
        write, keep, new, show = (given + self.from_output(output)).chunk(4, 1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        output = show.sigmoid() * cell.tanh()
        return output, torch.cat([output, cell], 1)


class RecurrentNet(Net):
    """Dense layers, then recurrent cells.

    From a plain replay it reads a state's frames in turn, from a zero carry. Otherwise its carry lasts the episode: it
    reads `batch[carry_key]` and leaves the new one in `batch["next_" + carry_key]`. A batch with a `restart` column is
    sequences of `seq_len` steps, one with a `history` is a SequenceReplay's, and any other is single steps.
    """

    Settings = RecurrentSettings
    settings: RecurrentSettings

    def __init__(self, settings: RecurrentSettings, states: StateCodec) -> None:
        super().__init__(settings, states)
        self._frames = 1 if states.replayed else states.frames  # that go into one step
        self.encoder = (
            ImageEncoder(self, settings.conv_hid_layers, states, self._frames) if settings.conv_hid_layers else None
        )
        inputs = self.encoder.width if self.encoder else self._frames * states.frame_width
        self.layers, inputs = dense_stack(self, inputs + states.appended, settings.fc_hid_layers)
        self.width = settings.rnn_hidden_size
        widths = [inputs] + [self.width] * (settings.rnn_num_layers - 1)
        require_trainable(sum(3 * self.width * (width + self.width) for width in widths))
        self.cells = nn.ModuleList(Cell(self, width, self.width, settings.cell_type == "LSTM") for width in widths)
        self._size = len(widths) * self.width * (1 + (settings.cell_type == "LSTM"))
        self.carry_size = 0 if states.replayed else self._size

    def forward(self, batch: Batch) -> Tensor:
        if "history" in batch:
            return self._after_histories(batch)
        features, restart = self._encode(batch["state"]), None
        count, steps = batch["state"].shape[0], self._states.frames // self._frames
        if not self.carry_size:
            stored = features.new_zeros(count, 1, self._size)
        else:
            if "restart" in batch:
                steps = self.settings.seq_len
                restart = batch["restart"].view(-1, steps)
            stored = batch[self.carry_key].view(-1, steps, self._size)
        features, carry = self._run_cells(features.unflatten(0, (-1, steps)), stored, restart)
        if not self.carry_size:
            return features[:, -1]
        batch[f"next_{self.carry_key}"] = carry
        return features.flatten(0, 1)

    def _after_histories(self, batch: Batch) -> Tensor:
        """The features at each transition's position in its history. No gradient flows into the burn-in."""
        opens, carry, position = batch["burn_in"], batch[self.carry_key], batch["position"]
        history, burn_in = batch["history"].unflatten(0, (len(opens), -1)), opens.shape[1] - 1

        def run(states: Tensor, stored: Tensor, restart: Tensor | None) -> tuple[Tensor, Tensor]:
            features = self._encode(states.flatten(0, 1)).unflatten(0, states.shape[:2])
            return self._run_cells(features, stored[:, None].expand(-1, states.shape[1], -1), restart)

        if burn_in:
            with torch.no_grad():
                carry = torch.where(opens[:, -1:], carry, run(history[:, :burn_in], carry, opens)[1])
        outputs, _ = run(history[:, burn_in:], carry, None)
        is_there = position.unsqueeze(2) == torch.arange(outputs.shape[1], device=position.device)
        return (is_there.float() @ outputs).flatten(0, 1)

    def _encode(self, state: Tensor) -> Tensor:
        """What the first cell gets, with a row for each step of each state."""
        frames, appended = self.split(state)
        count, steps = frames.shape[0], frames.shape[1] // self._frames
        frames = frames.reshape(count * steps, self._frames, -1)
        features = self.encoder(frames) if self.encoder else frames.flatten(1)
        if appended is not None:
            features = torch.cat([features, appended[:, None].expand(-1, steps, -1).flatten(0, 1)], 1)
        return self.layers(features).float()

    def _run_cells(self, features: Tensor, stored: Tensor, restart: Tensor | None) -> tuple[Tensor, Tensor]:
        """As `Cell.forward`, for all the cells. Their carries lie side by side."""
        carries = []
        for cell, stored_carry in zip(self.cells, stored.chunk(len(self.cells), 2), strict=True):
            features, carry = cell(features, stored_carry, restart)
            carries.append(carry)
        return features, torch.cat(carries, 1)
