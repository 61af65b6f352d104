"""The libraries' private names that we rely on. Each test fails if its library changes one."""

import pickle

import accelerate
import numpy as np
import pytest
import torch
from accelerate.optimizer import AcceleratedOptimizer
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


def test_accelerate_keeps_the_forward_method_that_autocast_wraps():
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Linear(1, 1)
    forward, accelerator.native_amp = model.forward, True
    assert accelerator.prepare_model(model)._original_forward == forward != model.forward


def test_a_compiled_module_leads_back_and_dynamo_has_its_switch():
    assert torch.compile(model := nn.Linear(1, 1))._orig_mod is model and hasattr(torch._dynamo.config, "optimize_ddp")


def test_ddps_reducer_can_be_armed_and_regrouped():
    assert callable(torch.distributed.Reducer.prepare_for_backward) and callable(
        torch.distributed.Reducer._rebuild_buckets
    )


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
    torch.manual_seed(0)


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
    assert nn.functional.mse_loss(logits, logits, reduction="sum").grad_fn._saved_reduction == 2
