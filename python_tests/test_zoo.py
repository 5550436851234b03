"""Models other than MLPs, each through every call against the float64 reference."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lipkern
from lipkern import clipped_grads
from lipkern._base import memory
from lipkern._kernels.terms import Spread
from python_tests.capture.test_mlp import Reverse, hooked
from python_tests.cases import Net, assert_accurate, check, mlp
from python_tests.training.by_hand import assert_same_weights, descend, per_sample_gradients


class Around(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Product(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, w: x @ w)
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, g: (g @ ctx.saved_tensors[1].T, ctx.saved_tensors[0].T @ g))


def pooled(*layers):
    return Around(lambda m, x: m.body(x).flatten(2).sin().sum(2)[:, :2], body=nn.Sequential(*layers))


def with_alias():
    model = Net(lambda m, x: m.b(F.linear(m.a(x).tanh(), m.alias[0])))
    model.alias = [model.a.weight]
    return model


def tied_table():
    return Around(
        lambda m, x: F.linear(m.table(x).tanh(), m.table.weight).sin().sum(1)[:, :2],
        table=nn.Embedding(40, 24, padding_idx=1),
    )


def siamese(m, x):
    return m.a(x).tanh()[:, :2] - m.a(x + 1e-4).tanh()[:, :2]


def image_changed_through_a_view(m, x):
    image = m.a(x)
    image.flatten(1).mul_(torch.arange(36.0))
    return F.avg_pool2d(image, 2).flatten(1)[:, :2]


def residual_images(m, x):
    image = F.max_pool2d(m.a(x).relu_(), 2)
    image = m.b(image).add_(image).tanh()
    return image.view(len(x), -1)[:, 3:5] + torch.cat([image, image], 1).mean()


def tokens(m, x):
    """Wide enough that the NTK goes by pairs of positions."""
    h = m.table(x) + m.places(torch.arange(x.shape[1]))
    h = torch.addmm(m.a.bias, h.flatten(0, 1).tanh(), m.a.weight)[None].sin()
    return m.head(F.linear(h, m.table.weight)[:, -1] @ m.b.weight)


# name: (model, the shape of a sample or None for token ids, path)
ZOO = {
    "circular": (
        lambda: pooled(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="circular"),
            nn.ReLU(True),
            nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), 2, 2),
            nn.GroupNorm(2, 6),
        ),
        (2, 5, 6),
        "factored",
    ),
    "residual images": (
        lambda: Around(residual_images, a=nn.Conv2d(2, 24, 2), b=nn.Conv2d(24, 24, 3, padding=1)),
        (2, 5, 3),
        "factored",
    ),
    "an image changed through a view": (
        lambda: Around(image_changed_through_a_view, a=nn.Conv2d(2, 3, 2)),
        (2, 4, 5),
        "factored",
    ),
    "tokens": (
        lambda: Around(
            tokens,
            table=nn.Embedding(90, 80),
            places=nn.Embedding(30, 80),
            a=nn.Linear(80, 80),
            b=nn.Linear(5, 90),
            head=nn.Linear(5, 2),
        ),
        None,
        "factored",
    ),
    "1-D same": (
        lambda: pooled(
            nn.Conv1d(2, 30, 4, padding="same"),
            nn.BatchNorm1d(30).eval(),
            nn.Conv1d(30, 30, 3, padding="valid"),
        ),
        (2, 4),
        "factored",
    ),
    "3-D": (
        lambda: pooled(nn.Conv3d(1, 2, 2, padding=1, padding_mode="reflect"), nn.ConvTranspose3d(2, 2, 2)),
        (1, 2, 3, 2),
        "factored",
    ),
    "sequence": (
        lambda: pooled(nn.Linear(30, 40), nn.ReLU(True), nn.LayerNorm(40), nn.Linear(40, 1)),
        (2, 2, 30),
        "factored",
    ),
    "encoder": (
        lambda: pooled(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()),
        (3, 8),
        "factored",
    ),
    "padding_idx and tying": (tied_table, None, "factored"),
    "reuse and an unused layer": (
        lambda: Net(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight) @ m.a.weight.T @ m.b.weight),
        (4,),
        "factored",
    ),
    "other uses": (
        lambda: Net(
            lambda m, x: (
                torch.addmm(m.b.bias, m.a(x) * m.a.weight[0], m.b.weight, alpha=2) + (m.a.weight @ x.T).T
            )
        ),
        (4,),
        "factored",
    ),
    "weight as data": (
        lambda: Net(lambda m, x: m.b(x @ F.linear(m.a.weight, m.a.weight) + m.b(m.spare.bias))),
        (4,),
        "factored",
    ),
    "siamese": (lambda: Around(siamese, a=nn.Linear(30, 30)), (30,), "factored"),
    "branch on a value": (
        lambda: Net(lambda m, x: m.a(x) if x.sum() > 0 else m.a(m.b(m.a(x)))),
        (4,),
        "factored",
    ),
    "inner derivative": (
        lambda: Net(lambda m, x: m.b(torch.func.grad(lambda z: m.a(z).sin().sum())(x))),
        (4,),
        "factored",
    ),
    "new Function": (lambda: Net(lambda m, x: m.b(Product.apply(m.a(x), m.a.weight))), (4,), "factored"),
    "old Function": (lambda: Net(lambda m, x: m.b(Reverse.apply(m.a(x)))), (4,), "loop"),
    "hook": (lambda: Net(lambda m, x: m.b(hooked(h) if (h := m.a(x)).requires_grad else h)), (4,), "loop"),
    "alias": (with_alias, (4,), "loop"),
    "recurrent": (
        lambda: Around(lambda m, x: m.cell(x)[0][:, -1], cell=nn.LSTM(3, 2, batch_first=True)),
        (4, 3),
        "loop",
    ),
    "checkpoint": (
        lambda: Net(lambda m, x: x + checkpoint(lambda z: m.a(z).tanh(), x, use_reentrant=False)),
        (4,),
        "loop",
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def loss(output, y):
    return (output.cos().sum() - y.sum()).square()


def member(name, dtype=torch.float64):
    make, shape, _ = ZOO[name]
    x = torch.randint(4, (7, 3)) if shape is None else torch.randn(7, *shape, dtype=dtype)
    return make().to(dtype), x, torch.randn(7, 1, dtype=dtype)


@pytest.mark.parametrize("name", ZOO)
def test_every_call(name):
    model, x, y = member(name)
    assert lipkern.explain(model, x, y, loss).path == ZOO[name][2], lipkern.explain(model, x, y, loss)
    check(lipkern.parameter_grad_norms, model, x, y, loss)
    check(lipkern.empirical_ntk, model, x[:2], x, chunk_size=3)
    kernel = check(lipkern.empirical_ntk, model, x, form="matrix")
    op, v = lipkern.NTKOperator(model, x), torch.randn(len(kernel), 2, dtype=torch.float64)
    assert_accurate(op @ v, kernel @ v)
    assert_accurate(op.diagonal(), kernel.diagonal())
    if x.is_floating_point():
        check(lipkern.jacobian_norms, model, x, p=1)
    rate = lipkern.rates.Exponential(0.5)
    expected, opt = (
        descend(model, [(x, y)] * 2, 0.01, rate, loss=loss)[0],
        lipkern.LipschitzGD(model, 0.01, rate, loss=loss),
    )
    for _ in range(2):
        opt.backward(x, y)
        opt.step()
    assert_same_weights(model, expected, 1e-8)


@pytest.mark.parametrize("name", ZOO)
def test_float32_norms(name):
    model, x, y = member(name, torch.float32)
    check(lipkern.grad_norms, model, x, y, loss)


@pytest.mark.parametrize("form", ["trace", "per_output", "full"])
@pytest.mark.parametrize("name", ["tokens", "siamese", "residual images"])
def test_the_kernel_by_pairs_of_positions(monkeypatch, name, form):
    model, x, _ = member(name, torch.float32)
    monkeypatch.setattr(memory, "CHUNK_BYTES", 2000)
    add_gram, calls = Spread.add_gram, []
    monkeypatch.setattr(Spread, "add_gram", lambda *arguments: calls.append(add_gram(*arguments)))
    kernel = check(lipkern.empirical_ntk, model, x, form=form)
    assert calls and torch.equal(kernel, kernel.permute(1, 0, *range(kernel.ndim - 1, 1, -1)))
    check(lipkern.empirical_ntk, model, x[:3], x[:, :2] if name == "tokens" else x, form=form)


def test_samples_that_use_a_weight_at_different_numbers_of_positions():
    def repeats(m, x):
        h = m.a(m.a(x).sin())
        return (m.a(h.tanh()) if x[0, 0] > 0 else h)[:, :2]

    model, x = Around(repeats, a=nn.Linear(40, 40)).double(), torch.randn(6, 40).double()
    x[:2, 0], x[3, 5] = torch.tensor([-1, 1]), math.nan
    check(lipkern.empirical_ntk, model, x, form="matrix")


def test_bfloat16_and_small_chunks(monkeypatch):
    model, x, y = member("sequence", torch.bfloat16)
    exact = lipkern.reference.grad_norms(copy.deepcopy(model).double(), x, y, loss)
    assert_accurate(
        lipkern.grad_norms(model, x, y, loss), exact, lambda: lipkern.reference.grad_norms(model, x, y, loss)
    )
    monkeypatch.setattr(memory, "CHUNK_BYTES", 100)
    check(lipkern.parameter_grad_norms, model.double(), x, y, loss)


@pytest.mark.parametrize(
    "name", ["mlp", "circular", "padding_idx and tying", "branch on a value", "recurrent"]
)
@pytest.mark.parametrize("mode", ["one limit", "a limit each", "weight", "weight, made twice"])
def test_clipped_sums(monkeypatch, name, mode):
    model, x, y = (mlp(4, 5, 2).double(), *member("alias")[1:]) if name == "mlp" else member(name)
    each, names = per_sample_gradients(model, x, y, loss)[0], [*dict(model.named_parameters())]
    norms = torch.stack([g.flatten(1).norm(dim=1) for g in each])
    total, calls = norms.norm(dim=0), []
    limits = norms.median(1).values + 1e-3
    options, factors = {
        "one limit": ({"max_norm": total.median()}, (total.median() / total).clamp(max=1).expand_as(norms)),
        "a limit each": (
            {"max_norm": dict(zip(names, limits.tolist()))},
            (limits[:, None] / norms).clamp(max=1),
        ),
    }.get(
        mode, ({"weight": lambda n: calls.append(n) or n / n.sum()}, (total / total.sum()).expand_as(norms))
    )
    if mode == "weight, made twice":
        monkeypatch.setattr(lipkern._gradients.clipping, "_CHUNKS_HELD", 0)
    found = clipped_grads(model, x, y, loss, chunk_size=5, **options)
    assert list(found.grads) == names and len(calls) == ("weight" in mode)
    assert_accurate(found.norms, total)
    assert_accurate(found.losses, torch.stack([loss(model(x[i : i + 1]), y[i]) for i in range(7)]).detach())
    for ours, gradients, own in zip(found.grads.values(), each, factors):
        assert_accurate(ours, torch.tensordot(own, gradients, 1))


@pytest.mark.parametrize(
    "make", [lambda: mlp(4, 5, 2, activation=nn.ReLU), ZOO["other uses"][0], ZOO["old Function"][0]]
)
def test_non_finite_samples_are_skipped_or_spread(make):
    model, x = make(), torch.randn(5, 4)
    clean = clipped_grads(model, x[[0, 2, 3]], max_norm=1)
    x[1, 0], x[4, 1] = math.nan, math.inf
    skipped = clipped_grads(model, x, max_norm=1, nonfinite="skip")
    torch.testing.assert_close(skipped.grads, clean.grads)
    assert skipped.norms.isfinite().tolist() == [True, False, True, True, False]
    assert next(iter(clipped_grads(model, x[:4], max_norm=1).grads.values())).isnan().all()


@pytest.mark.parametrize("held", [0, 32])
def test_norms_and_sums_share_each_dropout_mask(monkeypatch, held):
    monkeypatch.setattr(lipkern._gradients.clipping, "_CHUNKS_HELD", held)
    model = nn.Sequential(nn.Dropout(), nn.Linear(64, 1, bias=False))
    found = clipped_grads(model, torch.ones(9, 64), weight=lambda norms: 2 / norms**2, chunk_size=4)
    assert found.grads["1.weight"].sum().item() == pytest.approx(9) and len(found.norms.unique()) > 2


def test_an_empty_batch_with_nested_targets():
    model, x, _ = member("circular")
    found = clipped_grads(model, x[:0], {"a": [x[:0]], "b": 3}, loss, max_norm=1)
    assert found.norms.shape == (0,) and not any(gradient.any() for gradient in found.grads.values())
    assert lipkern.explain(model, x[:0]).path == "factored"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "neither"),
        ({"max_norm": 0}, "must be positive"),
        ({"max_norm": {"0.weight": 1}}, "lacks '0.bias'"),
        ({"weight": torch.sum}, "one factor"),
        ({"max_norm": 1, "nonfinite": "zero"}, "nonfinite must"),
    ],
)
def test_bad_clipping(options, message):
    with pytest.raises(ValueError, match=message):
        clipped_grads(mlp(2, 1), torch.ones(3, 2), **options)


@pytest.mark.parametrize("form", ["trace", "full"])
def test_the_cross_block_of_two_models(form):
    def residual(m, x):
        return m.scale * torch.autograd.grad(m.u(x.requires_grad_()).sum(), x, create_graph=True)[0]

    u, (x1, x2) = mlp(2, 5, 2).double(), torch.randn(2, 3, 2, dtype=torch.float64)
    other = Around(residual, u=u, scale=nn.Parameter(torch.tensor(2.0).double()))
    rows = [
        torch.stack(
            [
                torch.cat(
                    [
                        g.flatten()
                        for g in torch.autograd.grad(
                            value, [*u.parameters()], retain_graph=True, materialize_grads=True
                        )
                    ]
                )
                for value in outputs.flatten()
            ]
        ).view(3, 2, -1)
        for outputs in (u(x1), other(x2.clone()))
    ]
    exact = torch.einsum("nop,mop->nm" if form == "trace" else "nop,mqp->nmoq", *rows)
    for call in (lipkern.empirical_ntk, lipkern.reference.empirical_ntk):
        assert_accurate(call(u, x1, x2, model2=other, form=form), exact)
        assert not call(u, x1, model2=copy.deepcopy(u), form=form).any()


def language_loss(output, labels):
    return F.cross_entropy(output.logits[0, :-1], labels[0, 1:])


@pytest.mark.parametrize("kind", ["GPT2", "Bert", "frozen base"])
def test_padded_hugging_face_batches_are_factored(kind):
    import transformers

    if kind == "Bert":
        config = transformers.BertConfig(
            vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24
        )
        model = transformers.BertForMaskedLM(config)
    else:
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(
                vocab_size=30, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
            )
        )
    for name, parameter in model.double().named_parameters():
        parameter.requires_grad_(kind != "frozen base" or "c_attn" in name)
    ids, mask = (
        torch.randint(30, (6, 5)),
        (torch.arange(5) < torch.tensor([5, 3, 1, 5, 2, 4])[:, None]).long(),
    )
    batch, labels = (
        transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask}),
        ids.masked_fill(mask == 0, -100),
    )
    assert lipkern.explain(model.train(), batch, labels, language_loss).path == "factored"
    check(lipkern.parameter_grad_norms, model.eval(), batch, labels, language_loss)
    check(lipkern.empirical_ntk, model, batch, output=lambda raw: raw.logits[:, 0, :2])


def test_pretrained_distilgpt2_on_padded_sentences():
    import transformers

    try:
        tokenizer, model = (
            kind.from_pretrained("distilbert/distilgpt2")
            for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
        )
    except OSError as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(
        ["The cat sat on the warm mat.", "Gradients are long."], padding=True, return_tensors="pt"
    )
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert lipkern.explain(model, batch, labels, language_loss).path == "factored"
    check(lipkern.grad_norms, model, batch, labels, language_loss)
