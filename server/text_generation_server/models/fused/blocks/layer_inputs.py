"""Gemma 4's per-layer embeddings: each layer gates a small vector that comes straight from the token."""

from dataclasses import dataclass

from text_generation_server.models.fused.architecture import Record
from text_generation_server.models.fused.graph import Buffer, Graph
from text_generation_server.models.fused.loader import Loader, Norm, Shapes, linear_shapes

_TABLE, _PROJECTION = "model.embed_tokens_per_layer", "model.per_layer_model_projection"


@dataclass(frozen=True)
class LayerEmbeddings:
    """Makes the vectors of all layers. As a sublayer it comes first, and adds nothing."""

    vocab_size: int
    hidden_size: int
    layers: int
    norm: Norm

    def shapes(self) -> Shapes:
        width = self.layers * self.norm.width
        tables = linear_shapes(_TABLE, self.vocab_size, width)
        return tables | linear_shapes(_PROJECTION, width, self.hidden_size) | self.norm.shapes()

    def load(self, loader: Loader) -> Record:
        size, width = self.norm.width, self.layers * self.norm.width
        words = loader.shard.columns(self.vocab_size)
        table, projection = loader.table(_TABLE, words), loader.linear([(_PROJECTION, range(width))])
        # The projection is to be divided by the root of the hidden size, which only the epsilon would notice.
        norm = loader.norm(self.norm)._replace(epsilon=self.norm.epsilon * self.hidden_size)

        def record(graph: Graph, inputs: Buffer) -> list[Buffer]:
            def fill(vectors: Buffer) -> None:
                found, projected = graph.shared(_TABLE, width), graph.floats(_PROJECTION, width)
                graph.program.embed(table, words.start, words.stop, width, found[graph.group.rank], size**0.5)
                graph.linear(inputs, projection, projected)
                graph.barrier()
                graph.program.add_norm(vectors, list(found), width, fresh=True)
                for first in range(0, width, size):
                    own, addends = vectors[:, first:], [projected[:, first:]]
                    graph.program.add_norm(own, addends, size, post_norm=norm, residual_scale=0.5**0.5)

            graph.lasting(_TABLE, width, fill)
            return []

        return record


@dataclass(frozen=True)
class LayerInput:
    """It is small, so every rank computes all of it."""

    name: str
    embeddings: LayerEmbeddings
    index: int
    activation: str

    def shapes(self) -> Shapes:
        size, hidden = self.embeddings.norm.width, self.embeddings.hidden_size
        gate = linear_shapes(f"{self.name}.per_layer_input_gate", size, hidden)
        return gate | linear_shapes(f"{self.name}.per_layer_projection", hidden, size)

    def load(self, loader: Loader) -> Record:
        size, hidden = self.embeddings.norm.width, self.embeddings.hidden_size
        gate = loader.linear([(f"{self.name}.per_layer_input_gate", range(size))])
        projection = loader.linear([(f"{self.name}.per_layer_projection", range(hidden))])

        def record(graph: Graph, inputs: Buffer) -> list[Buffer]:
            vectors = graph.floats(_TABLE, self.embeddings.layers * size)[:, self.index * size :]
            gates, gated = graph.floats("gates", size), graph.activations("gated", size)
            graph.linear(inputs, gate, gates)
            graph.program.gate(gates, vectors, size, self.activation, gated)
            graph.linear(gated, projection, output := graph.floats("whole", hidden))
            return [output]

        return record
