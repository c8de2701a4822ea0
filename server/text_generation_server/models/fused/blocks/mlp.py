"""The gated MLP. Ranks share out its columns."""

from dataclasses import dataclass

from text_generation_server.models.fused.architecture import Record
from text_generation_server.models.fused.graph import Buffer, Graph
from text_generation_server.models.fused.loader import Loader, Shapes, linear_shapes


@dataclass(frozen=True)
class Mlp:
    gate: str
    up: str  # the same as `gate` if one matrix holds both, the gate first
    down: str
    hidden_size: int
    size: int
    activation: str
    bias: bool = False

    def shapes(self) -> Shapes:
        outputs = self.size * (2 if self.gate == self.up else 1)
        return (
            linear_shapes(self.gate, outputs, self.hidden_size, self.bias)
            | linear_shapes(self.up, outputs, self.hidden_size, self.bias)
            | linear_shapes(self.down, self.hidden_size, self.size, self.bias)
        )

    def load(self, loader: Loader) -> Record:
        columns = up_columns = loader.shard.columns(self.size)
        if self.gate == self.up:
            up_columns = range(self.size + columns.start, self.size + columns.stop)
        loader.undo_act_order(self.down, (self.gate, self.up))
        gate_up = loader.gate_up((self.gate, columns), (self.up, up_columns))
        down = loader.partial_sum(self.down, columns)

        def record(graph: Graph, inputs: Buffer) -> list[Buffer]:
            gated = graph.activations("gated", len(columns))
            graph.linear(inputs, gate_up, gated, gate=self.activation)
            return graph.project_out(gated, down)

        return record
