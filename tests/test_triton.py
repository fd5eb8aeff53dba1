"""The GPU kernels: interpreted and compiled on any machine, and run where there is a GPU."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from bronx_gnn import diffuse
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.kernels import backends
from bronx_gnn.kernels.reference import Reference
from bronx_gnn.kernels.self_check import disagreement
from bronx_gnn.noise.addressed import Noise
from tests.commands import UNTRACKED, bronx, execute, torchrun
from tests.device_cases import CASES, assert_same_answer, source_and_settings, train_resume_and_predict
from tests.graphs import make_shards, small_graph
from tests.oracles import check_sample_edges, dense_diffusion, random_problem, value_and_gradients
from tests.runs import assert_same_state

triton = pytest.importorskip("triton", reason="Triton is for Linux only")
CPU = torch.device("cpu")


def test_the_interpreted_kernels_agree_with_the_matrix_exponential():
    """Triton reads its switch when it is imported, hence the other process."""
    root = Path(__file__).parents[1]
    execute(sys.executable, "-m", "tests.triton_probe", env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=root).ok()


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_as_the_backend_would_launch_it(capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from bronx_gnn.kernels.gpu.backend import WARPS, TritonBackend, arguments, tile
    from bronx_gnn.noise.gpu_kernel import NUMBERS_IN_A_PROGRAM, fill

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    pointers = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32", torch.int64: "*i64"}
    binaries = {}

    class Compiling(TritonBackend):
        def launch(self, kernel, adjacency, shape, *args):
            for sides in (tile(*shape), tile(*(8, 16)[: len(shape)])):
                values = arguments(adjacency, args)
                kinds = [
                    pointers[v.dtype] if torch.is_tensor(v) else {int: "i64", float: "fp32"}[type(v)] for v in values
                ]
                signature = dict(zip(kernel.arg_names, kinds + ["constexpr"] * len(sides), strict=True))
                target, options = GPUTarget("cuda", capability, 32), {"num_warps": WARPS}
                binaries[kernel.__name__] = triton.compile(ASTSource(kernel, signature, sides), target, options).asm

    assert "failed" not in disagreement(Compiling(), CPU)  # Nothing ran, so its numbers are of course wrong.
    adjacency, _ = Adjacency.from_edges(torch.tensor([0]), torch.tensor([0]), 1, 1)
    x = torch.ones(1, 8, 16, requires_grad=True)
    Compiling().series(adjacency, x[..., 0], x, (0.2, 0.5, 0.3), state_type=torch.bfloat16).sum().backward()
    assert set(binaries) == {"normalise", "normalise_backward", "product", "adjoint", "dots", "draw", "draw_backward"}
    kinds = ["*i64", "i64", "i32", "i32", "i32", "*fp32", "constexpr"]
    source = ASTSource(fill, dict(zip(fill.arg_names, kinds, strict=True)), {"NUMBERS": NUMBERS_IN_A_PROGRAM})
    binaries["fill"] = triton.compile(source, GPUTarget("cuda", capability, 32)).asm
    assert all(asm["cubin"] and f".target sm_{capability}" in asm["ptx"] for asm in binaries.values())


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_the_self_check_says_what_is_wrong(fault, monkeypatch):
    class Faulty(Reference):
        def edge_scores(self, *args):
            if fault == "raises":
                raise RuntimeError("no compiler")
            return 1.01 * super().edge_scores(*args)

    monkeypatch.setattr("bronx_gnn.kernels.gpu.backend.TritonBackend", Faulty)
    assert ("edge scores" if fault == "wrong" else "no compiler") in backends.checked_triton.__wrapped__(CPU)


def test_a_sound_backend_passes_the_self_check_even_under_inference_mode():
    with torch.inference_mode():
        assert disagreement(backends.choose_backend("numba", CPU), CPU) is None


@pytest.mark.gpu
def test_the_gpu_takes_triton():
    assert type(backends.choose_backend("auto", torch.device("cuda", 0))).__name__ == "TritonBackend"


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 16), (32, 8), (3, 5), (1, 1), (1, 130)])
def test_diffuse_on_the_gpu_agrees_with_the_matrix_exponential(shape):
    edge_index, *tensors = random_problem(60, 2000, *shape)
    on_gpu = edge_index.cuda()
    found = value_and_gradients(
        lambda w, x: diffuse(on_gpu, w, x, 4.0, tolerance=1e-7), *tensors, torch.float32, "cuda"
    )
    expected = value_and_gradients(lambda w, x: dense_diffusion(edge_index, w, x, 4.0), *tensors)
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(0, 1, 4, 4), (5000, 2, 3, 5), (5000, 1, 8, 4), (900, 1, 32, 8)])
def test_the_sample_and_the_kl_on_the_gpu_agree_with_their_formulas(shape):
    check_sample_edges(backends.choose_backend("triton", torch.device("cuda", 0)), *shape, device="cuda")


@pytest.mark.gpu
def test_a_hub_and_its_offsets_on_the_gpu_agree_with_the_reference(monkeypatch):
    monkeypatch.setattr("bronx_gnn.kernels.gpu.hubs.MOST_EDGES", 3)
    device = torch.device("cuda", 0)
    assert disagreement(backends.choose_backend("triton", device), device) is None


@pytest.mark.gpu
def test_the_gpu_draws_the_same_noise():
    keys, noise = torch.arange(1000) ** 4, Noise(3, 7)
    assert torch.equal(noise.uniform("edges", keys.cuda(), range(9)).cpu(), noise.uniform("edges", keys, range(9)))


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "blocks"), [("exact", 0), ("sampled", 2)])
def test_training_on_every_gpu_gives_the_cpu_result(mode, blocks):
    make_shards(small_graph(sparse=True), "shards", parts=4)
    for device, workers in (("cpu", 1), ("cuda", min(torch.cuda.device_count(), 4))):
        where = ("--device", device, "--workers", workers, "--out", device)
        bronx(
            "train", "shards", *where, "--set", f"halo.mode={mode}", "--set", f"model.blocks={blocks}", *UNTRACKED
        ).ok()
    assert json.loads(Path("cuda/run.json").read_text())["started_with"]["backend"] == "triton"
    on_cpu, on_gpu = (json.loads(Path(device, "metrics.json").read_text()) for device in ("cpu", "cuda"))
    for name in ("train/loss", "train/kl", "test/nll"):
        assert on_gpu[name] == pytest.approx(on_cpu[name], rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["exact", "sampled"])
@pytest.mark.parametrize("case", CASES)
def test_every_kind_and_task_on_the_gpu_gives_the_cpu_result(case, mode):
    source, settings = source_and_settings(case, mode)
    if case == "the torch backend":
        settings["diffusion.backend"] = "torch"
    expected = train_resume_and_predict(source, settings, "cpu", stops=[3], device="cpu")
    found = train_resume_and_predict(source, settings, "cuda", stops=[1, 3], device="cuda")
    assert json.loads(Path("cuda/run.json").read_text())["started_with"]["device"] == "cuda"
    assert_same_answer(found, expected, case)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["model.blocks=0", "model.blocks=2", "model.kind=gat", "diffusion.backend=torch"])
def test_a_run_on_the_gpu_resumes_bit_for_bit(cli, setting):
    make_shards(small_graph(2000), "shards")
    command = ("train", "shards", "--device", "cuda", *UNTRACKED, "--set", setting, "--set", "train.cooldown=0")
    for out, epochs in (("whole", 8), ("run", 4), ("run", 8)):
        cli(*command, "--set", "eval.every=2", "--set", f"train.epochs={epochs}", "--out", out, "--resume").ok()
    assert_same_state("run", "whole")


@pytest.mark.gpu
def test_nccl_carries_a_halo_and_the_gradients():
    """With one GPU, in a group of one."""
    torchrun(min(torch.cuda.device_count(), 4), "-m", "tests.nccl_probe", cwd=Path(__file__).parents[1]).ok()
