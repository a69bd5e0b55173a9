import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers.modeling_utils
from torch import nn

from snugfit.errors import CaptureError
from snugfit.lazy import LazyInitContext, is_lazy
from tests.lazy.support import assert_same_bits, lazily


def test_a_lazy_tensor_reads_as_a_plain_one():
    with LazyInitContext():
        parameter = nn.Parameter(torch.empty(2, 3))
        assert isinstance(parameter, nn.Parameter) and parameter.requires_grad and parameter.is_leaf
        assert parameter.cpu() is parameter and parameter.to(torch.float32) is parameter
        assert not isinstance(parameter.data, nn.Parameter) and not parameter.data.requires_grad
        assert repr(parameter) == "<lazy Parameter of shape (2, 3), torch.float32, on cpu>"
        assert not is_lazy(torch.empty(2, device="meta")) and parameter.to("meta").is_meta


def test_an_exception_leaves_torch_as_it_was():
    def namespaces():
        return [dict(vars(owner)) for owner in (nn.init, nn.Parameter, torch.Tensor, transformers.modeling_utils)]

    before = namespaces()
    with pytest.raises(KeyError), LazyInitContext(), LazyInitContext():
        nn.Linear(2, 2)
        raise KeyError
    assert namespaces() == before
    assert type(nn.Linear(2, 2).weight) is nn.Parameter and torch.is_grad_enabled()


def test_other_threads_are_not_affected():
    def draw():
        return nn.init.trunc_normal_(nn.Parameter(torch.empty(9)), generator=torch.Generator().manual_seed(1))

    with ThreadPoolExecutor(1) as other, LazyInitContext():
        plain = other.submit(draw).result()
        theirs = other.submit(lazily, draw).result()
        ours = draw()
    assert type(plain) is nn.Parameter
    assert_same_bits([plain, theirs.materialize(), ours.materialize()], [draw()] * 3)


@pytest.mark.parametrize(
    ("program", "name"),
    [
        (lambda: torch.rand(3).to_sparse(), "aten::_to_sparse"),
        (lambda: torch.zeros(3, layout=torch.sparse_coo), "aten::zeros"),
        (lambda: torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint8), "aten::quantize_per_tensor"),
        (lambda: torch.rand(3).set_(torch.UntypedStorage(12)), "aten::set_"),
        (lambda: torch.rand(3).copy_(torch.empty(3, device="meta")), "aten::copy_"),
        (lambda: torch.ops._c10d_functional.all_reduce(torch.rand(3), "sum", "0"), "all_reduce"),
    ],
)
def test_an_op_that_cannot_be_recorded_is_named(program, name):
    with pytest.raises(CaptureError, match=f"{name}.* cannot be recorded"):
        lazily(program)


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.rand(3) + torch.rand(4),
        lambda: torch.empty(3).normal_(0, -1),
        lambda: torch.empty(3, dtype=torch.long).uniform_(),
        lambda: torch.empty(-1),
        lambda: torch.rand(3).item(),
        lambda: nn.Linear(2, 2).weight.zero_(),
    ],
)
def test_a_mistake_raises_eagers_error_at_once(program):
    with pytest.raises(RuntimeError) as expected:
        program()
    with pytest.raises(RuntimeError) as actual:
        lazily(program)
    assert str(actual.value) == str(expected.value)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'per-tensor'"):
        LazyInitContext(rng="per-tensor")
    with pytest.raises(TypeError, match=r"nn\.Module"):
        LazyInitContext.materialize(torch.ones(2))


@pytest.mark.slow
def test_transformers_is_never_imported_and_may_be_imported_inside_the_context(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11, bos_token_id=0, eos_token_id=0)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    program = f"""
import sys, torch
from snugfit.lazy import LazyInitContext, is_lazy
with LazyInitContext():
    LazyInitContext.materialize(torch.nn.Linear(2, 2))
    assert not {{"transformers", "safetensors"}} & set(sys.modules)
    from transformers import AutoModel
    model = AutoModel.from_pretrained({str(tmp_path)!r})
assert all(map(is_lazy, model.parameters()))
LazyInitContext.materialize(model)(torch.tensor([[1]]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
