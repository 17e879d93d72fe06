"""The single-task baseline of the numeric family, fitted with scikit-learn."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, Ridge

from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.numeric_fitting import fit_numeric_schema
from t2t_mtl.data.task import Task
from t2t_mtl.models.predictors import Prediction, build_class_predictions

# A finite substitute for minus infinity, for a class without training rows.
UNSEEN_CLASS_LOGIT = -30.0


def predict_baseline(
    task: Task, evaluation_sets: Sequence[EvaluationSet]
) -> dict[EvaluationSet, list[Prediction]]:
    """Fit logistic or ridge regression to the train split of `task`, and predict `evaluation_sets`.

    The features are the task's standardized input columns. The L2 penalty is scikit-learn's default of 1.
    """
    schema = fit_numeric_schema([task], has_shared_features=False, is_linear=True)
    train_table = task.splits["train"]
    class_count = len(task.definition.classes)
    fit_intercept = not task.definition.standardized
    if class_count:
        estimator = LogisticRegression(fit_intercept=fit_intercept, tol=1e-6, max_iter=1000)
    else:
        estimator = Ridge(fit_intercept=fit_intercept)
    estimator.fit(schema.compute_feature_matrix(train_table), train_table.targets)
    predictions = {}
    for evaluation_set in evaluation_sets:
        features = schema.compute_feature_matrix(evaluation_set.table)
        if class_count:
            predictions[evaluation_set] = _predict_classes(estimator, features, class_count)
        else:
            predictions[evaluation_set] = [
                Prediction(value) for value in estimator.predict(features).tolist()
            ]
    return predictions


def _predict_classes(
    classifier: LogisticRegression, features: np.ndarray, class_count: int
) -> list[Prediction]:
    decision_values = classifier.decision_function(features)
    if decision_values.ndim == 1:
        # A binary classifier returns only the logit of its second class.
        decision_values = np.column_stack([np.zeros(len(features)), decision_values])
    logits = np.full((len(features), class_count), UNSEEN_CLASS_LOGIT)
    logits[:, classifier.classes_] = decision_values
    return build_class_predictions(log_softmax(logits, axis=1))
