"""Compressed gradient sync, on real ranks and against PyTorch's own hook."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from cluster import joined, on_ranks
from reelrl.compress.powersgd import PowerSgd
from reelrl.compress.sharding import RowSharding
from reelrl.distributed.ranks import Ranks

RANK = 3


def compressor(shapes, ranks, wire=None, **options):
    rows = {name: range(shape[0]) for name, shape in shapes.items()}
    return PowerSgd(shapes, RowSharding(ranks, rows), RANK, 0, wire, **options)


def against_the_hook(rendezvous):
    with joined(rendezvous) as ranks:
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in ((40, 30), (30, 50), (50, 2))))
        wrapped, state = torch.nn.parallel.DistributedDataParallel(model), PowerSGDState(None, RANK, 2)
        wrapped.register_comm_hook(state, powerSGD_hook)
        weights = dict(model.named_parameters())
        ours, errors, sent = compressor({name: weight.shape for name, weight in weights.items()}, ranks), [], []
        all_reduce = dist.all_reduce
        for step in range(8):
            inputs = torch.randn(16, 40, generator=torch.Generator().manual_seed(10 * step + ranks.rank))
            own = torch.autograd.grad(model(inputs).sin().sum() / 2, list(weights.values()))
            model.zero_grad()
            wrapped(inputs).sin().sum().backward()
            if step == 2:  # the hook's first: take over the state that it has made
                order = [name for name in weights if name in ("0.weight", "1.weight")][::-1]
                bases = state.q_memory_dict[0].split([weights[name].shape[1] * RANK for name in order])
                ours.bases = {name: basis.view(-1, RANK).clone() for name, basis in zip(order, bases, strict=True)}
                ours.errors = {
                    name: 2 * g - weights[name].grad for name, g in zip(weights, own, strict=True) if name in order
                }
            elif step > 2:
                dist.all_reduce = lambda tensor, **options: sent.append(tensor.nbytes) or all_reduce(tensor, **options)
                ours.sync(gradients := dict(zip(weights, own, strict=True)))
                dist.all_reduce = all_reduce
                errors += [float((gradients[n] - w.grad).norm() / w.grad.norm()) for n, w in weights.items()]
        return max(errors), sent, ranks.replicas.bytes_summed


def test_it_matches_pytorchs_hook_in_two_collectives():
    dense = 30 + 50 + 2 * 50 + 2  # the vectors, and a matrix that is too small to gain
    for error, sent, counted in on_ranks(2, against_the_hook):
        assert error < 1e-4
        assert sent == [4 * (RANK * (30 + 50) + dense), 4 * RANK * (40 + 30)] * 5 and counted == sum(sent)


@pytest.fixture
def alone():
    sync = compressor({"w": torch.Size([40, 30]), "b": torch.Size([40])}, Ranks())

    def step(matrix, vector=0.0):
        sync.sync(gradients := {"w": matrix.clone(), "b": torch.full([40], vector)})
        return gradients["w"]

    torch.manual_seed(0)
    return sync, step


def test_error_feedback_loses_nothing(alone):
    sync, step = alone
    given = torch.randn(20, 40, 30)
    torch.testing.assert_close(sum(map(step, given)) + sync.errors["w"], given.sum(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("decay", [0.5, 0])
def test_the_next_step_gets_the_decayed_error(decay):
    sync = compressor({"w": torch.Size([40, 30])}, Ranks(), error_decay=decay)
    error = torch.zeros(40, 30)
    for given in torch.randn(3, 40, 30, generator=torch.Generator().manual_seed(0)):
        sync.sync(gradients := {"w": given.clone()})
        left = torch.linalg.svd(gradients["w"]).U[:, :RANK]
        torch.testing.assert_close(gradients["w"], left @ left.T @ (given + error), atol=1e-4, rtol=0)
        error = decay * (given + error - gradients["w"])
        torch.testing.assert_close(sync.errors, {"w": error} if decay else {})


def test_zeros_give_zeros_and_keep_the_warm_start(alone):
    sync, step = alone
    assert not step(torch.zeros(40, 30)).any()
    low_rank = torch.randn(40, RANK) @ torch.randn(RANK, 30)
    torch.testing.assert_close(step(low_rank), low_rank, atol=1e-3, rtol=0)
    sync.errors, basis = {}, sync.bases["w"].clone()
    assert not step(torch.zeros(40, 30)).any() and torch.equal(sync.bases["w"], basis)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_leaves_no_trace(alone, bad):
    sync, step = alone
    step(matrix := torch.randn(40, 30))
    error, basis = sync.errors["w"].clone(), sync.bases["w"].clone()
    assert step(matrix, bad).isnan().all()
    matrix[3, 4] = bad
    assert step(matrix).isnan().all()
    assert torch.equal(sync.errors["w"], error) and torch.equal(sync.bases["w"], basis)


def in_both_dtypes(rendezvous):
    with joined(rendezvous) as ranks:
        shapes, found = {"w": torch.Size([40, 30]), "b": torch.Size([40])}, []
        for wire in (None, torch.bfloat16):
            torch.manual_seed(ranks.rank)
            sync, before, lost = compressor(shapes, ranks, wire), ranks.replicas.bytes_summed, torch.zeros(40, 30)
            for _ in range(5):
                gradients = {name: torch.randn(shape) for name, shape in shapes.items()}
                lost += 2 * gradients["w"]
                sync.sync(gradients)
                lost -= gradients["w"]
            found.append(
                (gradients, ranks.replicas.bytes_summed - before, float((lost - sync.errors["w"]).abs().max()))
            )
        (exact, _, _), (rounded, _, _) = found
        gap = float((rounded["w"] - exact["w"]).norm() / exact["w"].norm())
        return gap, torch.equal(rounded["b"], exact["b"]), rounded["w"].tolist(), [each[1:] for each in found]


def test_bfloat16_factors_halve_their_bytes_and_their_rounding_is_fed_back():
    first, second = on_ranks(2, in_both_dtypes)
    gap, has_exact_vectors, gradient, counts = first
    assert 0 < gap < 0.05 and has_exact_vectors and gradient == second[2]
    assert [sent for sent, _ in counts] == [5 * (size * RANK * 70 + 4 * 40) for size in (4, 2)]
    assert all(lost < 1e-4 for _, lost in counts)
