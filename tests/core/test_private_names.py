"""The libraries' private names that we rely on. Each test fails if its library changes one."""

import pickle
from unittest import mock

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from helpers import run_in_groups
from torch import nn


def test_accelerate_lists_what_it_has_prepared_and_wraps_it_once():
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Linear(1, 1)
    optimizer = AcceleratedOptimizer(inner := torch.optim.SGD(model.parameters()))
    optimizer._is_accelerate_prepared = True
    given = model, optimizer, torch.optim.lr_scheduler.StepLR(inner, 1), torch.utils.data.DataLoader([1])
    prepared = accelerator.prepare(*given)
    accelerator.register_for_checkpointing(model)
    assert prepared[1] is optimizer and accelerator._custom_objects == [model]
    assert (
        *accelerator._models,
        *accelerator._optimizers,
        *accelerator._schedulers,
        *accelerator._dataloaders,
    ) == prepared


def test_accelerates_loader_can_copy_without_blocking():
    assert accelerate.data_loader.DataLoaderShard([1], _non_blocking=True)._non_blocking


def test_accelerate_keeps_the_forward_method_that_autocast_wraps():
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Linear(1, 1)
    forward, accelerator.native_amp = model.forward, True
    assert accelerator.prepare_model(model)._original_forward == forward != model.forward


def test_a_compiled_module_leads_back_and_dynamo_has_its_switch():
    assert torch.compile(model := nn.Linear(1, 1))._orig_mod is model and hasattr(torch._dynamo.config, "optimize_ddp")


def test_ddps_reducer_can_be_armed_and_regrouped_and_the_group_counts_its_collectives(tmp_path):
    run_in_groups("core/test_private_names:use_the_reducer", tmp_path, [2])
    assert (tmp_path / "seen").read_text() == "2 processes, gradient 0.5, 1 collective, regrouped True and False"


def use_the_reducer(root):
    accelerate.PartialState(cpu=True)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    assert isinstance(dist.distributed_c10d._get_default_store(), dist.Store)
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    model.reducer.prepare_for_backward([])
    model.module(torch.full([1], float(dist.get_rank()))).sum().backward()
    seen = f"{dist.get_world_size()} processes, gradient {model.module.weight.grad.item()}, "
    seen += f"{count() - before} collective, "
    seen += f"regrouped {model.reducer._rebuild_buckets()} and {model.reducer._rebuild_buckets()}"
    if dist.get_rank() == 0:
        (root / "seen").write_text(seen)


def test_a_module_keeps_its_parts_in_three_tables():
    model = nn.Sequential(nn.BatchNorm1d(1))
    assert (list(model._modules), list(model[0]._parameters)) == (["0"], ["weight", "bias"])
    assert "running_mean" in model[0]._buffers


def test_the_native_writers_get_the_path_where_verify_looks_for_it(tmp_path):
    with mock.patch("torch.serialization._open_zipfile_writer", side_effect=OSError) as writer, pytest.raises(OSError):
        torch.save(1, tmp_path / "a")
    with mock.patch("safetensors.torch.serialize_file") as serialize:
        safetensors.torch.save_file({}, tmp_path / "b")
    assert (str(writer.call_args.args[0]), serialize.call_args.args[1]) == (str(tmp_path / "a"), tmp_path / "b")


def test_every_batchnorm_shares_a_base_and_a_change_in_place_is_counted():
    assert all(issubclass(kind, nn.modules.batchnorm._BatchNorm) for kind in (nn.BatchNorm3d, nn.SyncBatchNorm))
    assert torch.zeros(1).add_(1)._version == 1


def test_numpys_pickles_name_the_functions_that_we_allow():
    assert np.zeros(1).__reduce__()[0] is np._core.multiarray._reconstruct
    assert (
        np.float64(1).__reduce__()[0] is np._core.multiarray.scalar and pickle.loads(pickle.dumps(np.float64(1))) == 1
    )


def test_fused_optimizers_tell_the_scaler_that_they_unscale():
    assert torch.optim.SGD(nn.Linear(1, 1).parameters(), fused=True)._step_supports_amp_scaling


def test_the_scaler_knows_which_optimizers_are_unscaled():
    scaler, model = torch.amp.GradScaler("cpu"), nn.Linear(1, 1)
    scaler.scale(model.bias.sum()).backward()
    scaler.unscale_(optimizer := torch.optim.SGD(model.parameters()))
    assert scaler._per_optimizer_states[id(optimizer)]["stage"] is torch.amp.grad_scaler.OptState.UNSCALED


def test_a_seed_leaves_a_note_for_cuda():
    torch.manual_seed(2**62)
    assert any(torch.cuda._lazy_seed_tracker.get_calls())
    before = list(torch.xpu._lazy_seed_tracker.get_calls())
    torch.manual_seed(0)
    assert torch.xpu._lazy_seed_tracker.get_calls() != before


def test_a_scheduler_counts_its_steps_and_keeps_its_last_learning_rates():
    state = torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(nn.Linear(1, 1).parameters(), 2), float).state_dict()
    assert (state["_step_count"], state["_last_lr"]) == (1, [0])


def test_many_tensors_are_copied_in_one_call():
    torch._foreach_copy_(targets := [torch.zeros(1), torch.zeros(2)], [torch.ones(1), torch.ones(2)])
    assert all(each.all() for each in targets)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_has_its_linear_layer():
    assert torch.ops.mkldnn._linear_pointwise(torch.ones(1, 3), torch.ones(2, 3), None, "none", [], "").sum() == 6


def test_a_loss_leaves_its_reduction_and_its_total_weight_in_the_graph():
    logits, labels = torch.zeros(3, 2, requires_grad=True), torch.tensor([0, 1, -100])
    node = nn.functional.cross_entropy(logits, labels, torch.tensor([1.0, 4])).grad_fn
    assert (node._saved_total_weight, node._saved_reduction) == (5, 1)
    assert (node._saved_target.equal(labels), node._saved_weight.tolist()) == (True, [1, 4])
    assert (logits.sum(0).grad_fn._saved_dim, list(logits.sum(0).grad_fn._input_metadata[0].shape)) == ((0,), [2])
    assert ((logits * 3).grad_fn._saved_other, (torch.tensor(4) * logits).grad_fn._saved_self) == (3, 4)
    assert nn.functional.mse_loss(logits, logits, reduction="sum").grad_fn._saved_reduction == 2
