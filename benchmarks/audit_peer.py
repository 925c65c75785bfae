"""cleanlab's Datalab with its defaults, for `benchmarks.audit`. It runs in cleanlab's environment.

It gets both features and a classifier's cross-validated probabilities.
"""

import json
import sys
import time

import numpy as np
from cleanlab import Datalab
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict


def main() -> None:
    arrays, started = np.load(sys.argv[1]), time.perf_counter()
    embeddings, labels = arrays["embeddings"], arrays["labels"]
    model = LogisticRegression(max_iter=1000)
    chances = cross_val_predict(model, embeddings, labels, method="predict_proba")
    lab, kinds = (
        Datalab({"label": labels}, label_name="label"),
        ("outlier", "near_duplicate", "label"),
    )
    lab.find_issues(features=embeddings, pred_probs=chances, issue_types={k: {} for k in kinds})
    flagged = [np.flatnonzero(lab.get_issues(k)[f"is_{k}_issue"]).tolist() for k in kinds]
    print(json.dumps([flagged, time.perf_counter() - started]))


if __name__ == "__main__":
    main()
