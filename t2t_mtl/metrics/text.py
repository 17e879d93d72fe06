"""Word-level metrics of free text. Except for `token_f1`, they are decaNLP's (McCann et al. 2018).

Each scorer takes normalized predictions, and returns the row scores of its metrics on a scale of 0 to 100.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from t2t_mtl.metrics.influence import center_influences, compute_ratio_row_scores
from t2t_mtl.metrics.predictions import RowScoresByMetric, TextPredictions
from t2t_mtl.metrics.word_splitting import (
    has_non_latin_script,
    has_unspaced_script,
    split_tokens,
    split_words,
)

_PUNCTUATION_REMOVAL = str.maketrans("", "", string.punctuation)
_ARTICLE_PATTERN = re.compile(r"\b(a|an|the)\b")
_NO_ANSWER_WORDS = {"unanswerable"}
_BLEU_MAX_ORDER = 4
_ROUGE_TYPES = {"rouge1": "rouge1", "rouge2": "rouge2", "rouge_l": "rougeLsum"}


def to_percentages(values: Sequence[float]) -> np.ndarray:
    """Convert fractions or booleans to an array on a scale of 0 to 100."""
    return 100.0 * np.array(values, float)


def score_overlap(predictions: TextPredictions) -> RowScoresByMetric:
    """Compute exact match, normalized exact match and normalized word F1, each against the best reference."""
    exact_matches = []
    normalized_matches = []
    f1_scores = []
    for value, references in zip(predictions.values, predictions.references, strict=True):
        predicted_words = _normalize_words(value)
        reference_word_lists = [_normalize_words(reference) for reference in references]
        exact_matches.append(value in references)
        normalized_matches.append(predicted_words in reference_word_lists)
        f1_scores.append(max(_compute_word_f1(predicted_words, words) for words in reference_word_lists))
    return {
        "em": to_percentages(exact_matches),
        "nem": to_percentages(normalized_matches),
        "nf1": to_percentages(f1_scores),
    }


def _normalize_words(text: str) -> list[str]:
    """Split `text` into lowercase words, without punctuation and articles."""
    return _ARTICLE_PATTERN.sub(" ", text.lower().translate(_PUNCTUATION_REMOVAL)).split()


def _compute_word_f1(predicted_words: list[str], reference_words: list[str]) -> float:
    common_count = (Counter(predicted_words) & Counter(reference_words)).total()
    if not common_count:
        return 0.0
    return 2 * common_count / (len(predicted_words) + len(reference_words))


def score_token_f1(predictions: TextPredictions) -> RowScoresByMetric:
    """Compute word F1 against the best reference, in any script, and with articles and signs retained."""
    f1_scores = []
    for value, references in zip(predictions.values, predictions.references, strict=True):
        predicted_words, *reference_word_lists = (
            split_words(unicodedata.normalize("NFC", text)) for text in [value, *references]
        )
        if predicted_words in reference_word_lists:  # Including an empty answer.
            f1_scores.append(1.0)
        else:
            f1_scores.append(max(_compute_word_f1(predicted_words, words) for words in reference_word_lists))
    return {"token_f1": to_percentages(f1_scores)}


def score_corpus_f1(predictions: TextPredictions) -> RowScoresByMetric:
    """Compute corpus-level F1 over answers compared as word sets. `unanswerable` is the negative class."""
    predicted_sets = [_build_word_set(value) for value in predictions.values]
    reference_sets = [_build_word_set(" ".join(references)) for references in predictions.references]
    word_set_pairs = zip(predicted_sets, reference_sets, strict=True)
    true_positives = to_percentages(
        [predicted == reference != _NO_ANSWER_WORDS for predicted, reference in word_set_pairs]
    )
    predicted_positives = np.array([words != _NO_ANSWER_WORDS for words in predicted_sets], float)
    reference_positives = np.array([words != _NO_ANSWER_WORDS for words in reference_sets], float)
    return {
        "cf1": compute_ratio_row_scores(2 * true_positives, predicted_positives + reference_positives),
        "precision": compute_ratio_row_scores(true_positives, predicted_positives),
        "recall": compute_ratio_row_scores(true_positives, reference_positives),
    }


def _build_word_set(text: str) -> set[str]:
    return set(_normalize_words(text)) - {"and"}


def score_bleu(predictions: TextPredictions) -> RowScoresByMetric:
    """Compute corpus BLEU."""
    from sacrebleu.metrics import BLEU

    scorer = BLEU(lowercase=not predictions.is_case_sensitive, effective_order=True)
    sentence_scores = []
    for value, references in zip(predictions.values, predictions.references, strict=True):
        texts = [value, *references]
        # sacreBLEU's default tokenizer splits only at spaces and at ASCII punctuation.
        if has_unspaced_script(references):
            texts = [" ".join(split_tokens(text)) for text in texts]
        sentence_scores.append(scorer.sentence_score(texts[0], texts[1:]))
    row_statistics = np.array(
        [[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in sentence_scores]
    )
    corpus_statistics = row_statistics.sum(axis=0).tolist()
    *ngram_counts, predicted_length, reference_length = corpus_statistics
    bleu = BLEU.compute_bleu(
        correct=ngram_counts[:_BLEU_MAX_ORDER],
        total=ngram_counts[_BLEU_MAX_ORDER:],
        sys_len=predicted_length,
        ref_len=reference_length,
        smooth_method="exp",
    ).score
    # log(BLEU) is the mean of the log n-gram precisions, minus the brevity penalty.
    length_ratio = reference_length / predicted_length if 0 < predicted_length < reference_length else 0
    order_weights = np.full(_BLEU_MAX_ORDER, 1 / _BLEU_MAX_ORDER)
    elasticities = np.r_[order_weights, -order_weights, length_ratio, -length_ratio]
    log_gradients = elasticities / np.maximum(corpus_statistics, 1)
    influences = bleu * len(sentence_scores) * row_statistics @ log_gradients
    return {"bleu": center_influences(bleu, influences)}


def score_rouge(predictions: TextPredictions) -> RowScoresByMetric:
    """Compute the F-scores of ROUGE-1, ROUGE-2 and summary-level ROUGE-L with stemming, and their mean."""
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    # Without an explicit tokenizer the scorer logs through absl, which installs a handler on the root logger.
    rouge_types = list(_ROUGE_TYPES.values())
    default_scorer = RougeScorer(rouge_types, tokenizer=DefaultTokenizer(use_stemmer=True))
    # The default tokenizer drops every letter outside ASCII.
    unicode_scorer = RougeScorer(rouge_types, tokenizer=SimpleNamespace(tokenize=split_words))
    row_results = []
    for value, references in zip(predictions.values, predictions.references, strict=True):
        scorer = unicode_scorer if has_non_latin_script(references) else default_scorer
        row_results.append(
            scorer.score_multi(list(map(_split_sentences, references)), _split_sentences(value))
        )
    row_scores = {
        metric_name: to_percentages([result[rouge_type].fmeasure for result in row_results])
        for metric_name, rouge_type in _ROUGE_TYPES.items()
    }
    return {"rouge": np.mean(list(row_scores.values()), axis=0)} | row_scores


def _split_sentences(text: str) -> str:
    """Put one sentence on each line, which is the input format of `rougeLsum`."""
    return " ".join(text.split()).replace(".", "\n")
