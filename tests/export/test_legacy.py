import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import ExportError
from runner.export import arrays, legacy
from runner.export.graph import Graph
from runner.export.legacy import backpropagate
from tests.export.harness import Applied, step_of


def test_a_torch_without_the_exporter_is_named(monkeypatch):
    monkeypatch.setattr(torch.onnx, "export", lambda model, args, f=None: None)
    with pytest.raises(ExportError, match=r"no longer has the TorchScript exporter. Use mode.exporter=fx2onnx"):
        legacy.export(step_of(Applied(torch.tanh, [torch.ones(2)]), {}))


def test_a_missing_gradient_is_named():
    with pytest.raises(ExportError, match=r"Asin in the top module \(backward, .*no rule for its gradient"):
        legacy.export(step_of(Applied(torch.asin, [torch.rand(2)]), {}))


@settings(max_examples=12)
@given(st.booleans(), st.booleans(), st.tuples(*[st.integers(1, 4)] * 3))
def test_gemm_with_the_transpositions_that_torch_never_writes(flip_a, flip_b, lengths):
    rows, inner, columns = lengths
    left, right = torch.randn(rows, inner, requires_grad=True), torch.randn(inner, columns, requires_grad=True)
    expected = torch.autograd.grad((2 * left @ right).sin().sum(), [left, right])

    def stored(x, flip):
        return (x.T if flip else x).detach().contiguous().numpy()

    feeds, graph = {"a": stored(left, flip_a), "b": stored(right, flip_b)}, Graph()
    inputs = {name: graph.input(name, array.shape, array.dtype) for name, array in feeds.items()}
    product = graph.op("Gemm", *inputs.values(), transA=int(flip_a), transB=int(flip_b), alpha=2.0)
    gradients = backpropagate(arrays.sum_to(product.apply("Sin"), ()), inputs, set())
    model = graph.to_model({f"d{name}": gradient for name, gradient in gradients.items()})
    actual = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(
        None, feeds
    )
    torch.testing.assert_close(actual, list(map(stored, expected, (flip_a, flip_b))), rtol=1e-4, atol=1e-4)
