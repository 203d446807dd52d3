"""What an engine computes with and is not sent: its copies of its weights, its constants, and their addresses."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.shims.operator_graph import OperatorGraph
from tim_plugin import SyncCheck, fingerprint, record_start
from tim_plugin.guard.weights.faults import Kind, Reason
from tim_plugin.guard.weights.fingerprints import of_engine

WIDTH = 64
SYNCS = 4
CONVOLUTIONS = tuple(f"mixer.{part}_conv1d.weight" for part in "qkv")


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        for part in "qkv":
            self.add_module(f"{part}_conv1d", nn.Conv1d(WIDTH, WIDTH, 4, groups=WIDTH, bias=False))
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.attn_sink = nn.Parameter(torch.randn(WIDTH))

    def merged(self):
        return torch.cat([conv.weight.squeeze(1) for conv in (self.q_conv1d, self.k_conv1d, self.v_conv1d)])


def build():
    """On dummy weights."""
    torch.manual_seed(1)
    model = nn.ModuleDict({"mixer": Mixer(), "rotary_emb": nn.Module()}).bfloat16().requires_grad_(False)
    model.rotary_emb.register_buffer("cos_sin_cache", torch.arange(256.0).view(32, 8).cos(), persistent=False)
    return model


def weights(version, step=0.03):
    torch.manual_seed(0)
    shapes = {name: values.shape for name, values in nn.ModuleDict({"mixer": Mixer()}).state_dict().items()}
    return {name: 0.1 * torch.randn(shape) + version * step * torch.randn(shape) for name, shape in shapes.items()}


def follow(model, forward=None, after_load=None, warms_up=False, starts=False, step=0.03):
    """The result of each sync. Forward passes come between them, and in the warm-up."""
    if warms_up:
        forward(model.mixer)
    if starts:
        record_start(model)
    check = SyncCheck()
    results = []
    for version in range(SYNCS):
        model.load_state_dict(weights(version, step), strict=False)
        if after_load:
            after_load(model.mixer)
        results.append(check(fingerprint(weights(version, step)), pickle.loads(pickle.dumps(of_engine(model)))))
        if forward:
            forward(model.mixer)
    return results


def first_fault(results):
    return next(((version, result.faults) for version, result in enumerate(results) if result.faults), None)


# By name: how each is made, and from what.
COPIES = {
    "_merged_conv_weight": (Mixer.merged, CONVOLUTIONS),
    "_fused": (lambda mixer: mixer.merged().float().T.contiguous(), CONVOLUTIONS),
    "o_weight_t": (lambda mixer: mixer.o_proj.weight.T.contiguous(), ("mixer.o_proj.weight",)),
    "o_proj_weight": (lambda mixer: 1 + mixer.o_proj.weight.float(), ("mixer.o_proj.weight",)),
    "_attn_sink_local": (lambda mixer: nn.functional.pad(mixer.attn_sink[:32].float(), (0, 96)), ("mixer.attn_sink",)),
}


def made_once(name, make):
    def forward(mixer):
        if getattr(mixer, name, None) is None:
            setattr(mixer, name, make(mixer))

    return forward


@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize("warms_up", [False, True])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_from_the_first_forward_pass_is_named_at_the_second_sync_that_sees_it(name, warms_up, starts):
    make, sources = COPIES[name]
    results = follow(build(), made_once(name, make), warms_up=warms_up, starts=starts)
    version, [fault] = first_fault(results)
    assert version == (1 if warms_up else 2)
    assert fault.kind == Kind.STALE_COPY
    assert fault.name == f"mixer.{name}"
    assert fault.sources == sources
    assert results[version - 1].verified < 1
    for result in results[version:]:
        [finding] = result.findings
        assert finding.cause == "stale_weights"
        assert fault.name in finding.evidence


@pytest.mark.parametrize(
    ("keep", "name"),
    [
        (lambda copy: copy, "kept"),
        (lambda copy: [None, copy], "kept.1"),
        (lambda copy: {"decode": copy}, "kept.decode"),
        (lambda copy: SimpleNamespace(kept=copy), "impl.kept"),
    ],
)
def test_a_copy_is_found_by_its_values_wherever_it_is_kept_and_whatever_its_name(keep, name):
    results = follow(build(), made_once(name.partition(".")[0], lambda mixer: keep(mixer.merged())))
    [fault] = results[-1].faults
    assert fault == (Kind.STALE_COPY, f"mixer.{name}", (0,), 0, None, CONVOLUTIONS, True)


def test_a_buffer_that_was_a_copy_at_the_start_is_named_at_the_first_sync():
    model = build()
    model.mixer.register_buffer("kept", None, persistent=False)
    version, [fault] = first_fault(follow(model, made_once("kept", Mixer.merged), warms_up=True, starts=True))
    assert version == 0
    assert fault == (Kind.STALE_COPY, "mixer.kept", (0,), None, None, CONVOLUTIONS, True)


def test_a_copy_with_a_known_formula_is_verified_and_is_named_as_soon_as_it_departs_from_it():
    offsets = iter([1, 1, 2, 1])

    def refresh(mixer):
        mixer.o_proj.gemma_weight = mixer.o_proj.weight + next(offsets)

    results = follow(build(), after_load=refresh)
    assert [result.verified == 1 for result in results] == [True, True, False, True]
    assert results[2].faults == [
        (Kind.STALE_COPY, "mixer.o_proj.gemma_weight", (0,), None, None, ("mixer.o_proj.weight",), False)
    ]


def test_a_copy_that_a_sleep_wipes_is_named_at_once():
    forward = made_once("kept", Mixer.merged)
    results = follow(build(), forward, lambda mixer: mixer.kept.zero_(), warms_up=True, starts=True)
    assert [fault.kind for fault in results[0].faults] == [Kind.STALE_COPY]


@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize("habit", ["refreshes it", "drops it", "rebuilds it in each pass"])
@pytest.mark.parametrize("name", COPIES)
def test_an_engine_that_keeps_its_copy_up_raises_no_alarm(name, habit, starts):
    make, _ = COPIES[name]
    forward, after_load = {
        "refreshes it": (made_once(name, make), lambda mixer: getattr(mixer, name).copy_(make(mixer))),
        "drops it": (made_once(name, make), lambda mixer: setattr(mixer, name, None)),
        "rebuilds it in each pass": (lambda mixer: setattr(mixer, name, make(mixer)), None),
    }[habit]
    assert first_fault(follow(build(), forward, after_load, warms_up=True, starts=starts)) is None


def test_a_copy_that_is_rebuilt_in_each_pass_is_no_fault_where_the_engine_starts_on_the_checkpoint():
    model = build()
    model.load_state_dict(weights(0))
    results = follow(model, lambda mixer: setattr(mixer, "kept", mixer.merged()), warms_up=True, starts=True)
    assert first_fault(results) is None


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_refreshed_copy_is_verified_and_counts_with_its_bytes(is_buffer):
    model = build()
    if is_buffer:
        model.mixer.register_buffer("kept", None, persistent=False)
    for result in follow(model, after_load=lambda mixer: setattr(mixer, "kept", mixer.merged())):
        assert result.findings == []
        assert result.verified == 1
    model.mixer.kept = model.mixer.kept.flip(0)
    result = SyncCheck()(fingerprint(weights(SYNCS - 1)), of_engine(model))
    share = model.mixer.kept.nbytes / (model.mixer.kept.nbytes + sum(values.nbytes for values in model.parameters()))
    assert result.unchecked == [("mixer.kept", pytest.approx(share), Reason.REORDERED)]


@pytest.mark.parametrize("step", [0, 1e-7, 1e-5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_updates_that_a_copy_s_rounding_swallows_are_no_fault(step, dtype):
    def refresh(mixer):
        mixer.o_proj_weight = (1 + mixer.o_proj.weight).to(dtype)

    assert first_fault(follow(build(), after_load=refresh, step=step)) is None


def test_a_copy_of_a_weight_that_the_trainer_has_at_zero_is_verified():
    model = build()
    model.mixer.kept = model.mixer.attn_sink.float()
    record_start(model)
    model.mixer.attn_sink.zero_()
    model.mixer.kept.zero_()
    assert SyncCheck()(fingerprint(model.state_dict()), of_engine(model)).verified == 1


OTHERS = {
    "projection": lambda mixer: torch.randn(WIDTH, WIDTH),
    "weight_mask": lambda mixer: torch.rand(WIDTH, WIDTH).round(),
    "bias": lambda mixer: torch.zeros(WIDTH),
    "time_weight": lambda mixer: torch.rand(3, 4 * WIDTH),
    "loss_weight": lambda mixer: torch.rand(7),
    "initial_weight": lambda mixer: mixer.o_proj.weight.clone(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_an_attribute_that_only_has_a_weight_s_shape_or_name_is_unverified(name):
    for result in follow(build(), made_once(name, OTHERS[name]), warms_up=True, starts=True):
        assert result.findings == []
        assert [(tensor.name, tensor.reason) for tensor in result.unchecked] == [
            (f"mixer.{name}", Reason.UNKNOWN_ORIGIN)
        ]


def test_caches_views_indices_and_odd_tensors_are_passed_over():
    def forward(mixer):
        mixer.kv_cache = [torch.randn(4, WIDTH)]
        mixer.conv_weights = mixer.q_conv1d.weight.view(WIDTH, 4)
        mixer.slots = torch.randint(9, (WIDTH,))
        mixer.k_range = torch.rand(())
        mixer.odd = torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.empty(0), torch.ones(4)
        mixer.odd[-1].untyped_storage().resize_(0)

    for result in follow(build(), forward, warms_up=True, starts=True):
        assert result.findings == []
        assert result.verified == 1


def test_a_trainer_s_own_attributes_are_not_taken_for_what_it_sends():
    trainer = build()
    engine = build()
    trainer.mixer.hidden = torch.randn(3, WIDTH)
    engine.mixer.hidden = torch.randn(3, WIDTH)
    assert SyncCheck()(fingerprint(trainer), fingerprint(engine)).findings == []


@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize(
    ("name", "fill", "starts"),
    [
        ("cos_sin_cache", 0, False),
        ("cos_sin_cache", torch.nan, False),
        ("cos_sin_cache", 0.25, True),
        ("alibi_slopes", 0, True),
        ("alibi_slopes", 0.25, True),
    ],
)
def test_a_table_that_every_wake_up_loses_is_found_from_the_first_sync(name, fill, starts, is_buffer):
    model = build()
    table = model.rotary_emb._buffers.pop("cos_sin_cache")
    if is_buffer:
        model.rotary_emb.register_buffer(name, table, persistent=False)
    else:
        setattr(model.rotary_emb, name, table)
    for result in follow(model, after_load=lambda _: table.fill_(fill), starts=starts):
        assert [fault[:3] for fault in result.faults] == [(Kind.LOST_CONSTANT, f"rotary_emb.{name}", (0,))]
        assert result.verified == pytest.approx(1 - result.findings[0].share, abs=1e-4)


@pytest.mark.parametrize(("value", "kinds"), [(0, [Kind.LOST_CONSTANT]), (1, [])])
def test_the_first_sync_may_set_a_buffer_that_started_as_a_dummy_but_not_leave_it_blank(value, kinds):
    model = build()
    model.rotary_emb.register_buffer("_k_scale", torch.tensor(1e-3))
    for result in follow(model, after_load=lambda _: model.rotary_emb._k_scale.fill_(value), starts=True):
        assert [fault.kind for fault in result.faults] == kinds
        assert result.verified < 1


def test_what_a_table_was_made_from_may_be_lost():
    model = build()
    model.rotary_emb.inv_freq = torch.rand(4)
    assert first_fault(follow(model, after_load=lambda _: model.rotary_emb.inv_freq.zero_(), starts=True)) is None


def replace_data(model):
    model.mixer.o_proj.weight.data = model.mixer.o_proj.weight.clone()


def replace_parameter(model):
    model.mixer.o_proj.weight = nn.Parameter(model.mixer.o_proj.weight.clone(), requires_grad=False)


def wrap_again(model):
    model.mixer.o_proj.weight = nn.Parameter(model.mixer.o_proj.weight.data, requires_grad=False)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("change", [replace_data, replace_parameter, wrap_again])
def test_a_weight_is_at_fault_exactly_where_a_graph_would_read_its_old_address(change, graphs):
    model = build()
    inputs = torch.randn(2, WIDTH).bfloat16()
    with OperatorGraph() as graph:
        replayed = model.mixer.o_proj(inputs)
    record_start(model, graphs)
    change(model)
    model.load_state_dict(weights(0))
    graph.replay()
    is_broken = graphs and not replayed.equal(model.mixer.o_proj(inputs))
    result = SyncCheck()(fingerprint(weights(0)), of_engine(model))
    assert is_broken == (graphs and change is not wrap_again)
    assert [fault[:3] for fault in result.faults] == [(Kind.MOVED, "mixer.o_proj.weight", (0,))] * is_broken
    assert (result.verified < 1) == is_broken


@pytest.mark.parametrize("attention_in_graphs", [False, True])
def test_a_copy_that_the_loader_makes_anew_has_moved_and_a_scratch_tensor_has_not(attention_in_graphs):
    def load(mixer):
        mixer.kept = mixer.merged()
        mixer.hidden = torch.randn(3, WIDTH)

    model = build()
    load(model.mixer)
    record_start(model, True, attention_in_graphs)
    for result in follow(model, after_load=load):
        assert [fault[:2] for fault in result.faults] == [(Kind.MOVED, "mixer.kept")] * attention_in_graphs


def test_the_start_keeps_no_memory_alive_and_replicas_still_answer_alike():
    models = [build(), build()]
    for model in models:
        record_start(model, graphs=True)
    assert of_engine(models[0]).to_bytes() == of_engine(models[1]).to_bytes()
    storage = weakref.ref(model.mixer.o_proj.weight.untyped_storage())
    replace_data(model)
    gc.collect()
    assert storage() is None
