import pickle
from collections import Counter
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from hf_codenet import DataCollatorForCodeMLM, UserError, build_tokenizer, encode_lexemes
from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.tokenization.rules import CLASS_TOKENS
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.training.batches import MicroBatchDataset, sample_unchanged_targets
from hf_codenet.training.labels import find_masked_positions
from hf_codenet.training.mutation import LexemeMutator
from hf_codenet.training.sampler import StepBatchSampler


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer(" ".join(sorted(CLASS_TOKENS)[:100]))


@pytest.fixture(scope="module")
def lexeme_collator():
    return DataCollatorForCodeMLM(build_tokenizer(tokenization="lexeme"), seed=0, edit_fraction=0)


def test_masking_follows_notebook_recipe(tokenizer):
    ids = np.random.default_rng(0).integers(0, tokenizer.mask_token_id, (2_000, 256))
    batch = {
        name: tensor.numpy() for name, tensor in DataCollatorForCodeMLM(tokenizer, seed=0)(list(ids)).items()
    }
    inputs, is_target, is_maskable = (
        batch["input_ids"],
        batch["labels"] != IGNORE_INDEX,
        ids > tokenizer.unk_token_id,
    )
    assert not is_target[~is_maskable].any() and (batch["attention_mask"] == (ids != 0)).all()
    assert (batch["labels"][is_target] == ids[is_target]).all() and (
        inputs[~is_target] == ids[~is_target]
    ).all()
    assert is_target[is_maskable].mean() == pytest.approx(0.15, abs=0.003)
    is_masked, is_unchanged = (
        inputs[is_target] == tokenizer.mask_token_id,
        inputs[is_target] == ids[is_target],
    )
    assert is_masked.mean() == pytest.approx(0.8, abs=0.005)
    assert is_unchanged.mean() == pytest.approx(0.101, abs=0.005)  # a random token can be the original
    assert set(inputs[is_target][~is_masked & ~is_unchanged]) == set(range(2, tokenizer.mask_token_id))


def test_every_batch_has_target(tokenizer):
    assert DataCollatorForCodeMLM(tokenizer, mlm_probability=1e-9)([[5]])["labels"].tolist() == [[5]]


def test_given_labels_are_only_padded(tokenizer):
    examples = [{"input_ids": [5, 6], "labels": [IGNORE_INDEX, 9]}, {"input_ids": [7], "labels": [8]}]
    batch = DataCollatorForCodeMLM(tokenizer, mlm_probability=1)(examples)
    assert batch["input_ids"].tolist() == [[5, 6], [7, 0]]
    assert batch["labels"].tolist() == [[IGNORE_INDEX, 9], [8, IGNORE_INDEX]]


@pytest.mark.parametrize(("length", "expected"), [(3, 24), (250, 256)])
def test_pad_to_multiple_of_stays_within_model_length(length, expected, tokenizer):
    assert DataCollatorForCodeMLM(tokenizer, pad_to_multiple_of=24)([[5] * length])["input_ids"].shape == (
        1,
        expected,
    )


def test_masks_follow_torch_seed_and_change_between_calls(tokenizer):
    collator, examples = DataCollatorForCodeMLM(tokenizer), [[5] * 200]
    torch.manual_seed(0)
    first, second = collator(examples)["labels"], collator(examples)["labels"]
    torch.manual_seed(0)
    assert torch.equal(collator(examples)["labels"], first) and not torch.equal(first, second)


def test_invalid_input_names_parameter(tokenizer):
    with pytest.raises(UserError, match=r"`mlm_probability` \(2\)"):
        DataCollatorForCodeMLM(tokenizer, mlm_probability=2)
    with pytest.raises(UserError, match="input_ids column"):
        DataCollatorForCodeMLM(tokenizer)([{"text": "id ;"}])


def test_lexeme_batches_have_expected_views_masks_and_mutations(lexeme_collator, sample_sources):
    vocabulary = lexeme_collator.vocabulary
    batch = lexeme_collator(encode_lexemes(lexeme_collator.tokenizer, sample_sources) * 20)
    inputs, labels, is_token = (
        batch["input_ids"].numpy(),
        batch["labels"].numpy(),
        batch["attention_mask"].numpy() == 1,
    )
    assert ((labels != IGNORE_INDEX) == is_token).all() and inputs.max() < len(vocabulary)

    is_masked = inputs == vocabulary.mask_token_id
    mask_fractions = is_masked.sum(1) / is_token.sum(1)
    assert mask_fractions.mean() == pytest.approx(0.13, abs=0.01) and np.quantile(mask_fractions, 0.9) > 0.24
    is_class_row = (vocabulary.class_token_ids[inputs] == inputs).all(1)
    assert is_class_row.mean() == pytest.approx(0.1, abs=0.02)
    is_mutated = is_token & ~is_masked & (inputs != labels)
    assert not is_mutated[is_class_row].any()
    assert is_mutated.sum() / (is_token & ~is_masked)[~is_class_row].sum() == pytest.approx(0.02, abs=0.005)


def test_mutations_are_plausible_errors(lexeme_collator):
    vocabulary = lexeme_collator.vocabulary
    code = 'if ( count <= 10 ) first_call ( item -> member_a , "%d" , "Yes\\n" ) ; '
    code += "second_call ( other -> member_b ) ;"
    lexemes = code.split()
    ids = np.array([vocabulary.encode_lexemes(lexemes)] * 20_000)
    mutated = LexemeMutator(vocabulary).mutate(ids, np.full((len(ids), 1), 0.02), np.random.default_rng(0))
    spellings = dict(enumerate(vocabulary.tokens)) | dict(zip(ids[0].tolist(), lexemes))

    def count_errors(lexeme):
        return Counter(
            spellings[i] for i in mutated[:, lexemes.index(lexeme)].tolist() if spellings[i] != lexeme
        )

    for lexeme, expected in {"<=": "<", "first_call": "second_call", "member_a": "member_b"}.items():
        assert count_errors(lexeme).most_common(1)[0][0] == expected
    assert count_errors("10")["9"] > 100 and count_errors('"%d"')['"%lld"'] > 20
    assert count_errors('"Yes\\n"').total() < 60  # only the random replacements


def test_slot_numbers_do_not_leak_masked_name(lexeme_collator):
    tokenizer, vocabulary = lexeme_collator.tokenizer, lexeme_collator.vocabulary
    template = "{}; alpha_name; beta_name; gamma_name; beta_name;"
    batches = []
    for name in ("alpha_name", "gamma_name", "unseen_name"):
        collator = DataCollatorForCodeMLM(tokenizer, mutation_probability=0, seed=0, edit_fraction=0)
        batches.append(collator(encode_lexemes(tokenizer, [template.format(name)]) * 2_000))
    is_masked = batches[0]["input_ids"][:, 0] == vocabulary.mask_token_id
    first, last, unseen = (batch["input_ids"][is_masked] for batch in batches)
    assert torch.equal(first, last) and torch.equal(first, unseen)
    assert len(first[:, 2].unique()) > 50  # the slots are permuted
    assert (batches[2]["labels"][is_masked, 0] == vocabulary.token_to_id["id"]).all()
    is_visible = first[:, 2] != vocabulary.mask_token_id
    assert torch.equal(batches[0]["labels"][is_masked, 0][is_visible], first[is_visible, 2])


def build_sampler(lengths, **options):
    sequences = TokenSequences.from_lists([[index] * length for index, length in enumerate(lengths)])
    return StepBatchSampler(sequences, **{"max_length": 256, "batch_size": 8, "seed": 0} | options)


def test_sampler_depends_only_on_step():
    used, fresh = build_sampler([10] * 20), build_sampler([10] * 20)
    draws = [(batch.start_offsets.tolist(), rng.random()) for batch, rng in map(used.sample, range(8))]
    batch, rng = fresh.sample(7)
    assert (batch.start_offsets.tolist(), rng.random()) == draws[7]
    assert len({random_value for _, random_value in draws}) == 8 and draws[0][0] != draws[3][0]


def test_sampler_epoch_has_every_sequence_grouped_by_length():
    sampler = build_sampler(np.random.default_rng(0).integers(1, 257, 96), group_by_length=True)
    batches = [sampler.sample(step)[0].pad_to_array(-1) for step in range(sampler.steps_per_epoch)]
    assert sorted(np.concatenate([batch[:, 0] for batch in batches])) == list(range(96))
    assert sum((batch == -1).sum() for batch in batches) < 0.15 * sum(batch.size for batch in batches)


@pytest.mark.parametrize("has_documents", [False, True])
def test_fragments_fit_model_and_cross_only_program_boundaries(has_documents):
    sampler = build_sampler([40] * 50, fragment_fraction=1, max_length=30, has_documents=has_documents)
    batches = [sampler.sample(step)[0].pad_to_array(-1) for step in range(30)]
    assert {batch.shape[1] for batch in batches} >= {8, 16, 24, 30} and max(
        batch.shape[1] for batch in batches
    ) == 30
    assert any((batch[:, 0] != batch[:, 4]).any() for batch in batches) != has_documents


def test_sampled_targets_keep_corrupted_positions_and_total_weight(lexeme_collator, sample_sources):
    batch = lexeme_collator(encode_lexemes(lexeme_collator.tokenizer, sample_sources[:16]))
    input_ids, labels = batch["input_ids"].numpy(), batch["labels"].numpy()
    targets = sample_unchanged_targets(input_ids, labels, np.random.default_rng(0))
    weights = np.zeros(labels.shape)
    np.put_along_axis(weights, targets["target_positions"], targets["target_weights"], 1)
    has_label = labels != IGNORE_INDEX
    assert (weights[has_label & (input_ids != labels)] == 1).all() and weights.max() > 1
    assert (weights * has_label).sum(1) == pytest.approx(has_label.sum(1))


def test_example_masks_and_token_types_reach_model(tokenizer):
    example = {"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1], "token_type_ids": [0, 1, 1]}
    batch = DataCollatorForCodeMLM(tokenizer, mlm_probability=1)([example])
    assert batch["attention_mask"].tolist() == [[1, 0, 1]] and batch["token_type_ids"].tolist() == [[0, 1, 1]]
    assert batch["labels"].tolist() == [[5, IGNORE_INDEX, 7]]


def test_lexeme_collator_rejects_what_it_would_ignore(lexeme_collator):
    with pytest.raises(UserError, match=r"`mask_replace_prob` \(0.5\) applies only to class tokens"):
        DataCollatorForCodeMLM(lexeme_collator.tokenizer, mask_replace_prob=0.5)
    with pytest.raises(UserError, match="position_ids need `edit_fraction` 0"):
        DataCollatorForCodeMLM(lexeme_collator.tokenizer)([{"input_ids": [5], "position_ids": [3]}])


def list_weighted_rows(batch):
    """Return what the loss reads from each row, without padding."""
    rows = []
    for index, (input_ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"])):
        targets = zip(range(len(labels)), labels, np.ones(len(labels)))
        if "target_weights" in batch:
            targets = zip(*(batch[f"target_{name}"][index] for name in ("positions", "labels", "weights")))
        rows.append((input_ids[input_ids != 0].tolist(), [t for t in targets if t[1] != IGNORE_INDEX]))
    return rows


@pytest.mark.parametrize(("process_count", "accumulation_steps"), [(4, 1), (3, 1), (2, 3)])
def test_ranks_build_only_their_rows_of_same_batch(
    process_count, accumulation_steps, lexeme_collator, sample_sources
):
    collator = DataCollatorForCodeMLM(lexeme_collator.tokenizer)
    sequences = TokenSequences.from_lists(encode_lexemes(collator.tokenizer, sample_sources[:20]))
    sampler = StepBatchSampler(
        sequences, 40, 250, seed=0, has_documents=True, lookahead=8, fragment_fraction=0.5
    )

    def build_rows(step, rank, world_size, micro_batch_count):
        arguments = SimpleNamespace(
            process_index=rank, world_size=world_size, gradient_accumulation_steps=micro_batch_count
        )
        dataset = MicroBatchDataset(sampler, collator, arguments, "masked")
        indices = range(step * micro_batch_count, (step + 1) * micro_batch_count)
        return [row for index in indices for row in list_weighted_rows(dataset[index])]

    for step in range(3):
        expected, actual = build_rows(step, 0, 1, 1), []
        for rank in range(process_count):
            with mock.patch.object(collator, "mask_tokens", wraps=collator.mask_tokens) as mask_tokens:
                actual += build_rows(step, rank, process_count, accumulation_steps)
            assert mask_tokens.call_count == (1 if process_count == 4 else 2)  # of four blocks
        assert actual == expected


def test_batches_without_edits_are_those_of_stored_runs(lexeme_collator, sample_sources):
    collator = DataCollatorForCodeMLM(lexeme_collator.tokenizer, edit_fraction=0)
    sequences = TokenSequences.from_lists(encode_lexemes(collator.tokenizer, sample_sources[:20]))
    sampler = StepBatchSampler(sequences, 40, 200, seed=0, has_documents=True)
    arguments = SimpleNamespace(process_index=1, world_size=2, gradient_accumulation_steps=1)
    windows, rng = sampler.sample(3)
    expected, _ = collator.mask_tokens(windows.pad_to_array(0), rng, 40)
    assert (MicroBatchDataset(sampler, collator, arguments, "masked")[3]["input_ids"] == expected[1::2]).all()


def test_lexeme_labels_survive_pickling_and_compilation(lexeme_collator):
    batch = lexeme_collator([list(range(5, 50))] * 4)
    labels = pickle.loads(ForkingPickler.dumps(batch["labels"])).to("cpu").detach()
    assert torch.equal(
        find_masked_positions(labels), batch["input_ids"] == lexeme_collator.tokenizer.mask_token_id
    )
    assert torch.compile(lambda x: x.view(-1).max(), backend="aot_eager")(labels) == labels.max()
