"""Runs on pretrained models, against what transformers, peft and timm compute by themselves."""

import contextlib
import copy
import json
import math
import shutil
import weakref
from pathlib import Path

import peft
import psutil
import pytest
import safetensors.torch
import timm
import torch
import transformers
from support import curves, same_bits, saved_weights, tiny
from tiny_models import tiny_bert, tiny_gpt2, tiny_resnet, tiny_vit, write_texts
from tiny_text import END, WORDS
from torch import nn

from fling import cli
from fling.component.client import BaseClient
from fling.config.dicts import merge
from fling.dataset.prepare import read_texts
from fling.model import get_model
from fling.pipeline import Simulation, generic_model_pipeline
from fling.pipeline.export import export
from fling.pipeline.start import resume
from fling.utils.errors import ConfigError, DataError
from fling.utils.registry_utils import CLIENT_REGISTRY, MODEL_REGISTRY

TOKENS = dict(input_ids=torch.tensor([[5, 6, 9, 7], [12, 11, 5, 8]]))
NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


@pytest.fixture(scope='module')
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp('pretrained')
    tiny_bert(folder / 'bert'), tiny_gpt2(folder / 'gpt2'), tiny_vit(folder / 'vit'), tiny_resnet(folder / 'resnet')
    write_texts(folder / 'train.jsonl', 24), write_texts(folder / 'test.jsonl', 10)
    return folder


def on_text(home, folder, base='bert', **sections):
    files = dict(data_path=str(home / 'train.jsonl'), test_path=str(home / 'test.jsonl'))
    config = dict(
        data=dict(dataset='text', task='causal_lm' if base == 'gpt2' else 'auto', **files),
        model=dict(name='huggingface', path=str(home / base), lora=dict(r=2, dropout=0)),
        learn=dict(global_eps=2, local_eps=1, batch_size=6, threads=1, optimizer=dict(name='adamw', lr=0.02)),
        client=dict(client_num=2),
        launcher=dict(name='serial'),
        other=dict(logging_path=str(folder), quiet=True),
    )
    return merge(config, sections)


@pytest.fixture(scope='module')
def classifier(home):
    return generic_model_pipeline(on_text(home, home / 'classifier', client=dict(val_frac=0.25)))


@pytest.fixture(scope='module')
def language_model(home):
    return generic_model_pipeline(on_text(home, home / 'language model', 'gpt2'))


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def perplexity(model, tokenizer, path):
    """From the loss that transformers computes, one text at a time."""
    texts = [tokenizer(row['text'] + ' <end>', return_tensors='pt').input_ids for row in rows_of(path)]
    losses = [model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in texts]
    return math.exp(sum(losses) / sum(ids.numel() - 1 for ids in texts))


def fling(*arguments):
    return cli.main(list(map(str, arguments)))


def test_only_adapters_and_the_head_are_sent_and_stored(home, classifier):
    numbers = 2 * 2 * 2 * (16 + 16) + 2 * (16 + 1)  # two layers' queries and values at rank 2, and the head
    assert classifier.last('train/trans_cost(MB)') == pytest.approx(2 * numbers * 4 / 1e6)
    assert sum(x.numel() for x in saved_weights(classifier).values()) == numbers
    assert classifier.provenance.base['name'] == str(home / 'bert')
    model, base = classifier.model(), transformers.BertModel.from_pretrained(home / 'bert')
    assert isinstance(model, transformers.BertForSequenceClassification)
    assert torch.equal(model.bert.pooler.dense.weight, base.pooler.dense.weight)
    assert model(**TOKENS).logits.shape == (2, 2)


@pytest.mark.parametrize('own_client', [False, True])
def test_a_missed_fast_path_is_logged_only_if_the_user_could_mend_it(home, tmp_path, monkeypatch, own_client):
    monkeypatch.setitem(CLIENT_REGISTRY.own, 'own', type('Own', (BaseClient,), {}))
    with contextlib.closing(Simulation(on_text(home, tmp_path, client=dict(name='own') if own_client else {}))) as run:
        run.engine_log.note('Some steps are slow')
    assert ('are slow' in (tmp_path / 'log.txt').read_text()) == own_client
    assert json.loads((tmp_path / 'config.json').read_text())['engine_notes'] == ['Some steps are slow']


def test_the_logged_perplexity_is_that_of_the_exported_adapter(home, language_model, tmp_path):
    assert fling('export', language_model.path, '-o', tmp_path / 'adapter') == 0
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / 'adapter')
    tokenizer, logged = transformers.AutoTokenizer.from_pretrained(tmp_path / 'adapter'), 'after_aggregation_test'
    after = perplexity(model, tokenizer, home / 'test.jsonl')
    assert language_model.last(f'{logged}/test_perplexity') == pytest.approx(after, rel=1e-5)
    with model.disable_adapter():
        assert perplexity(model, tokenizer, home / 'test.jsonl') > after * 1.05


@pytest.mark.parametrize('which', [dict(), dict(best=True), dict(client=1)])
def test_a_classifiers_exports_compute_what_the_run_does(home, classifier, tmp_path, which):
    model = classifier.client_model(1) if 'client' in which else classifier.model('best' if which else 'last')
    export(classifier, tmp_path / 'adapter', **which), export(classifier, tmp_path / 'whole', merge=True, **which)
    adapter = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / 'adapter', num_labels=2)
    whole = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / 'whole')
    for loaded in (adapter, whole):
        torch.testing.assert_close(loaded(**TOKENS).logits, model(**TOKENS).logits)
    assert whole.config.id2label == {0: 'early', 1: 'late'}


def test_instruction_tuning_scores_only_the_responses(home, tmp_path):
    for name, prompts in (('train', ['a b', 'c', 'd e f'] * 2), ('test', ['b a h', 'g'])):
        (tmp_path / f'{name}.jsonl').write_text(''.join(json.dumps(dict(q=x, a='c d')) + '\n' for x in prompts))
    files = dict(data_path=str(tmp_path / 'train.jsonl'), test_path=str(tmp_path / 'test.jsonl'))
    data = dict(prompt_column='q', response_column='a', **files)
    run = generic_model_pipeline(on_text(home, tmp_path / 'run', 'gpt2', data=data, learn=dict(micro_batch_size=2)))
    model, losses = run.model(), []
    for prompt in ('b a h', 'g'):
        ids = torch.tensor([[WORDS.index(x) for x in f'{prompt} c d <end>'.split()]])
        labels = torch.where(torch.arange(ids.numel()) < len(prompt.split()), -100, ids)
        losses.append(model(input_ids=ids, labels=labels).loss.item())
    assert run.last('after_aggregation_test/test_loss') == pytest.approx(sum(losses) / 2, rel=1e-5)


def test_export_overwrites_nothing_and_leaves_nothing_when_it_fails(classifier, tmp_path, capsys):
    (tmp_path / 'notes.txt').write_text('mine')
    assert fling('export', classifier.path, '-o', tmp_path) == 2
    assert fling('export', classifier.path, '-o', tmp_path / 'out', '--client', 2) == 2
    assert [file.name for file in tmp_path.iterdir()] == ['notes.txt']
    assert len(capsys.readouterr().err.splitlines()) == 2


def test_a_plain_model_is_exported_as_safetensors_and_starts_another_with_a_new_head(tmp_path):
    first = generic_model_pipeline(tiny(tmp_path / 'first'))
    export(first, tmp_path / 'out')
    exported = safetensors.torch.load_file(tmp_path / 'out' / 'model.safetensors')
    assert same_bits(exported, saved_weights(first))
    wider = dict(class_number=12, init=dict(path=tmp_path / 'out'), freeze=dict(name='except', roles=['head']))
    with pytest.raises(ConfigError, match=r"has fc.weight in shape \[10, 16\], not \[12, 16\].*keywords=\['fc'\]"):
        generic_model_pipeline(tiny(tmp_path / 'second', model=wider))
    wider['init']['skip'] = dict(name='contain', roles=['head'])
    second = generic_model_pipeline(tiny(tmp_path / 'second', model=wider))
    safetensors.torch.save_file({name: x + 1 for name, x in exported.items()}, tmp_path / 'out' / 'model.safetensors')
    with pytest.raises(ConfigError, match='first weights has changed'):
        resume(second.path, {'learn.global_eps': 3})
    shutil.rmtree(tmp_path / 'out')
    body = {name: x for name, x in second.model().state_dict().items() if not name.startswith('fc')}
    assert same_bits(body, {name: exported[name] for name in body})


def test_a_run_starts_another_on_its_base_unless_adapters_would_be_lost(home, classifier, tmp_path):
    with pytest.raises(ConfigError, match='holds adapters'):
        generic_model_pipeline(on_text(home, tmp_path / 'lost', model=dict(init=dict(path=classifier.path))))
    probe = dict(lora=None, freeze=dict(name='except', roles=['head']))
    first = generic_model_pipeline(on_text(home, tmp_path / 'first', model=probe))
    assert saved_weights(first).keys() == {'classifier.weight', 'classifier.bias'}
    section = first.config.model | dict(init=dict(path=first.path))
    assert same_bits(get_model({'model': section}).state_dict(), first.model().state_dict())
    with pytest.raises(ConfigError, match='lacks bert.embeddings'):
        get_model({'model': section | dict(path=tiny_bert(tmp_path / 'other', seed=1))})


def test_a_base_that_was_overwritten_is_stored_and_needs_a_merged_export(home, tmp_path):
    name, value = 'bert.pooler.dense.bias', torch.arange(16.0)
    weights = transformers.BertForSequenceClassification.from_pretrained(home / 'bert').state_dict() | {name: value}
    torch.save(weights, tmp_path / 'own.pt')
    init = dict(path=tmp_path / 'own.pt', skip=dict(name='except', keywords=[name]))
    run = generic_model_pipeline(on_text(home, tmp_path / 'run', model=dict(init=init)))
    assert [x for x in saved_weights(run) if 'lora' not in x and 'classifier' not in x] == [name]
    assert torch.equal(run.model().get_parameter(name), value)
    with pytest.raises(ConfigError, match=f'would lack {name}.*--merge'):
        export(run, tmp_path / 'out')


def test_a_run_moves_with_its_base_and_refuses_another(home, tmp_path):
    shutil.copytree(home / 'bert', tmp_path / 'old' / 'bert')
    here = dict(path=str(tmp_path / 'old' / 'bert'))
    generic_model_pipeline(on_text(home, tmp_path / 'old' / 'run', model=here, learn=dict(global_eps=1)))
    (tmp_path / 'old').rename(tmp_path / 'new')
    run = resume(tmp_path / 'new' / 'run', {'learn.global_eps': 2})
    assert same_bits(saved_weights(run), saved_weights(generic_model_pipeline(on_text(home, tmp_path / 'whole'))))
    tiny_bert(tmp_path / 'new' / 'bert', seed=1)
    for load in (run.model, lambda: run.client_model(0)):
        with pytest.raises(DataError, match='does not hold the pretrained weights'):
            load()
    with pytest.raises(ConfigError, match='pretrained weights .* have changed'):
        resume(run.path, {'learn.global_eps': 3})


@pytest.mark.parametrize(
    ('memory', 'tolerance'),
    [(dict(dtype='bfloat16'), 0.02), (dict(quantize='int8'), 0.02), (dict(quantize='nf4', dtype='bfloat16'), 0.15)],
)
def test_a_smaller_base_trains_alike_and_merges_into_what_was_scored(home, language_model, tmp_path, memory, tolerance):
    run = generic_model_pipeline(on_text(home, tmp_path / 'run', 'gpt2', model=memory))
    tag, model = 'after_aggregation_test/test_perplexity', run.model()
    assert 0 < abs(run.last(tag) / language_model.last(tag) - 1) < tolerance
    assert same_bits(*({x: torch.tensor(y.shape) for x, y in saved_weights(z).items()} for z in (run, language_model)))
    assert {x.dtype for x in model.parameters() if x.requires_grad} == {torch.float32}
    layer = max(model.transformer.h[0].mlp.c_fc.parameters(), key=torch.numel)
    assert layer.nbytes == 16 * 64 * {None: 2, 'int8': 1, 'nf4': 0.5}[memory.get('quantize')]
    export(run, tmp_path / 'whole', merge=True)
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / 'whole')
    scored = perplexity(whole, transformers.AutoTokenizer.from_pretrained(tmp_path / 'whole'), home / 'test.jsonl')
    assert scored == pytest.approx(run.last(tag), rel=0.02 if 'dtype' in memory else 1e-4)


def test_accumulation_and_checkpointing_change_only_rounding(home, tmp_path):
    """The parts of a batch differ in their numbers of tokens, so a mean of their means would be off."""
    sgd = dict(optimizer=dict(name='sgd', lr=0.5), max_grad_norm=0.3)

    def run(name, learn, model):
        model = dict(options=NO_DROPOUT, **model)
        return generic_model_pipeline(on_text(home, tmp_path / name, 'gpt2', learn=sgd | learn, model=model))

    sizes = []
    hook = nn.modules.module.register_module_forward_pre_hook(
        lambda layer, x: sizes.append(len(x[0])) if layer.training and type(layer).__name__ == 'GPT2MLP' else None
    )
    with hook:
        whole = run('whole', {}, {})
        calls = sizes.count(6)
        sizes.clear()
        parts = run('parts', dict(micro_batch_size=5), dict(gradient_checkpointing=True))
    assert 6 not in sizes and sizes.count(5) == sizes.count(1) == 2 * calls > 0  # once more for the backward pass
    torch.testing.assert_close(saved_weights(parts), saved_weights(whole), rtol=1e-4, atol=1e-6)
    for tag, curve in curves(whole).items():
        assert parts.metrics[tag] == pytest.approx(curve, rel=1e-5), tag


def test_accumulation_on_a_built_in_model_pools_metrics_that_are_no_means(tmp_path):
    sections = dict(model=dict(name='resnet4', norm='group'), client=dict(client_num=1))
    learn = dict(global_eps=1, metrics=['auroc', 'acc'])
    whole = generic_model_pipeline(tiny(tmp_path / 'whole', learn=learn | dict(engine='plain'), **sections))
    parts = generic_model_pipeline(tiny(tmp_path / 'parts', learn=learn | dict(micro_batch_size=4), **sections))
    torch.testing.assert_close(saved_weights(parts), saved_weights(whole), rtol=0, atol=1e-4)
    for name in ('auroc', 'acc', 'loss'):
        assert parts.last(f'train/train_{name}') == pytest.approx(whole.last(f'train/train_{name}'), rel=1e-4)


def test_accumulation_is_refused_for_a_step_that_would_ignore_it(tmp_path, monkeypatch):
    own = type('Own', (BaseClient,), dict(train_step=lambda *_: None))
    monkeypatch.setitem(CLIENT_REGISTRY.own, 'own_step', own)
    with pytest.raises(ConfigError, match='learn.micro_batch_size: .* own train_step'):
        generic_model_pipeline(tiny(tmp_path, client=dict(name='own_step'), learn=dict(micro_batch_size=2)))


def test_evaluation_holds_the_logits_of_one_training_batch(home, tmp_path):
    alive, most = weakref.WeakSet(), []

    def note(layer, _, output):
        if isinstance(layer, transformers.GPT2LMHeadModel) and not layer.training:
            alive.add(output.logits)
            most.append(sum(map(len, alive)))

    with nn.modules.module.register_module_forward_hook(note):
        learn = dict(global_eps=1, batch_size=4, metrics=['perplexity', 'acc', 'f1'])
        generic_model_pipeline(on_text(home, tmp_path, 'gpt2', learn=learn))
    assert len(most) >= 3 and max(most) == 4


class Copying(BaseClient):
    def before_train(self):
        self.teacher = copy.deepcopy(self.model)
        for ours, theirs in zip(self.model.parameters(), self.teacher.parameters(), strict=True):
            assert ours is not theirs and (ours.data_ptr() == theirs.data_ptr()) != ours.requires_grad
        address = max(self.model.parameters(), key=torch.numel).data_ptr()
        for line in Path('/proc/self/maps').read_text().splitlines():
            span, _, _, _, inode, *_ = line.split()
            if address in range(*(int(x, 16) for x in span.split('-'))):
                Path(self.args.extra.notes, f'{psutil.Process().pid}').write_text(inode)


@pytest.mark.skipif(not Path('/proc/self/maps').exists(), reason='needs Linux')
def test_workers_and_deep_copies_map_the_drivers_base(home, tmp_path, monkeypatch):
    monkeypatch.setitem(CLIENT_REGISTRY.own, 'copying', Copying)
    (notes := tmp_path / 'notes').mkdir()
    model = dict(path=tiny_bert(tmp_path / 'wide', width=384), gradient_checkpointing=True, quantize='int8')
    model |= dict(lora=dict(dropout=0.1))
    config = on_text(home, tmp_path / 'run', model=model, client=dict(name='copying'), extra=dict(notes=str(notes)))
    serial = generic_model_pipeline(config)
    files = {file.read_text() for file in notes.iterdir()}
    apart = generic_model_pipeline(merge(config, dict(launcher=dict(name='multiprocessing', num_proc=1))))
    assert same_bits(saved_weights(serial), saved_weights(apart))
    inodes = [file.read_text() for file in notes.iterdir()]  # The driver's is from the trial of the engines.
    assert len(inodes) == 2 and len(set(inodes)) == 1 and '0' not in {*inodes, *files}
    base = sum(x.nbytes for x in serial.model().parameters())
    assert sum(file.stat().st_size for file in (apart.path / 'checkpoint').iterdir()) < base  # with two teachers


def test_a_users_own_peft_model_on_their_own_quantised_base(home, tmp_path, monkeypatch):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build():
        base = transformers.BertForSequenceClassification.from_pretrained(home / 'bert')
        model = peft.get_peft_model(base, peft.LoraConfig(task_type='SEQ_CLS', r=2))
        quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False), lambda _, name: name.endswith('base_layer'))
        return model

    monkeypatch.setitem(MODEL_REGISTRY.own, 'own_peft', build)
    config = on_text(home, tmp_path / 'run', data=dict(tokenizer=str(home / 'bert'))) | dict(
        model=dict(name='own_peft')
    )
    run = generic_model_pipeline(config)
    assert run.last('train/trans_cost(MB)') == pytest.approx(2 * (256 + 34) * 4 / 1e6)
    export(run, tmp_path / 'adapter')
    theirs = build().eval()
    peft.set_peft_model_state_dict(theirs, safetensors.torch.load_file(tmp_path / 'adapter/adapter_model.safetensors'))
    torch.testing.assert_close(run.model()(**TOKENS).logits, theirs(**TOKENS).logits)


@pytest.mark.parametrize(
    ('base', 'options'),
    [
        ('resnet', dict(name='timm', freeze=dict(name='except', roles=['head']), dtype='bfloat16')),
        ('resnet', dict(name='timm', lora=dict(targets=['conv1']))),
        ('vit', dict(name='huggingface')),
    ],
)
def test_an_image_model_gets_a_new_head_and_loads_in_its_library(home, tmp_path, base, options):
    learn = dict(global_eps=1, engine='plain')
    run = generic_model_pipeline(tiny(tmp_path / 'run', model=dict(path=home / base, **options), learn=learn))
    export(run, tmp_path / 'out', merge='lora' in options)
    x = torch.rand(3, 3, *run.provenance.data['input_shape'][1:])
    if base == 'resnet':
        ours, theirs = run.model()(x), timm.create_model(f'local-dir:{tmp_path / "out"}', pretrained=True).eval()(x)
    else:
        loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / 'out')
        ours, theirs = run.model()(pixel_values=x).logits, loaded(pixel_values=x).logits
        assert transformers.AutoImageProcessor.from_pretrained(tmp_path / 'out').size['height'] == 16
    assert ours.shape == (3, 10)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.05 if 'dtype' in options else 1e-4)


def test_predict_takes_texts_from_the_command_and_from_files(home, classifier, tmp_path, capsys):
    (tmp_path / 'new.txt').write_bytes('\ufeffa b\r\n\r\nh g f e\r\n'.encode())
    (tmp_path / 'new.csv').write_text('id,text\n1,a b\n2,h g f e\n')
    assert fling('predict', classifier.path, '--json', tmp_path / 'new.txt', tmp_path / 'new.csv', '-t', 'a b') == 0
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [x.get('row') for x in answers] == [None, 1, 3, 1, 2]
    model, tokenizer = classifier.model(), transformers.AutoTokenizer.from_pretrained(home / 'bert')
    for answer, text in zip(answers, ['a b', *['a b', 'h g f e'] * 2], strict=True):
        early, late = model(**tokenizer(text, return_tensors='pt')).logits.softmax(1)[0].tolist()
        assert answer['classes'] == pytest.approx(dict(early=early, late=late), abs=1e-5)


def test_predict_continues_a_prompt_with_the_likeliest_tokens(home, tmp_path, capsys):
    run = generic_model_pipeline(on_text(home, tmp_path, 'gpt2', learn=dict(global_eps=1, local_steps=1)))
    model, expected = run.model(), []
    special = transformers.AutoTokenizer.from_pretrained(home / 'gpt2').all_special_tokens
    for token, letter in enumerate('abcdefgh', 5):
        ids = [5, token]
        while len(ids) < 5 and ids[-1] != END:
            ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
        expected.append(
            dict(text=f'a {letter}', continuation=' '.join(WORDS[x] for x in ids[2:] if WORDS[x] not in special))
        )
    assert fling('predict', run.path, *(f'--text={x["text"]}' for x in expected), '--max-new-tokens', 3, '--json') == 0
    assert any(x['continuation'] for x in expected)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected


def test_predict_numbers_rows_as_their_file_does(classifier, tmp_path, capsys):
    (tmp_path / 'new.jsonl').write_text('{"text": "a b"}\n{"text": null}\n{"text": "g h"}\n')
    (tmp_path / 'new.csv').write_text('id,text\n,\n2,a b\n')
    assert fling('predict', classifier.path, '--json', tmp_path / 'new.jsonl', tmp_path / 'new.csv') == 0
    assert [json.loads(line)['row'] for line in capsys.readouterr().out.splitlines()] == [1, 3, 2]


def test_a_txt_file_is_utf8_whatever_the_encoding_of_the_training_file(tmp_path):
    (file := tmp_path / 'new.txt').write_bytes('café\rthé'.encode())
    assert read_texts(file, {}, dict(encoding='cp1252')) == ([1, 2], [['café', 'thé']])
    for content, cause in [
        ('café'.encode('utf-16'), 'not UTF-8'),
        (b'a\nb\0', 'line 2 holds a NUL'),
        (b' ', 'no text'),
    ]:
        file.write_bytes(content)
        with pytest.raises(DataError, match=cause):
            read_texts(file, {}, {})
