"""How to read each metric, figure and gallery, and which way is better."""

HIGHER, LOWER = " Higher is better.", " Lower is better."
_CAUGHT = "The share of OOD images that the threshold flags." + HIGHER

COLUMNS = {
    "AUROC": "The chance that an OOD image scores above a normal one, whatever the threshold. 100 "
    "is perfect, and 50 is guessing." + HIGHER,
    "95% interval": "Where the figure would likely lie with other test images. Narrower is surer.",
    "AUPR-in": "The mean precision with which normal images are picked out." + HIGHER,
    "AUPR-out": "The mean precision with which OOD images are picked out." + HIGHER,
    "FPR95": "The share of OOD images let through when 95% of normal ones are kept." + LOWER,
    "FPR95-OOD": "The share of normal images rejected when 95% of OOD ones are caught." + LOWER,
    "ID kept": "The share of normal images that the threshold passes. It should be near --tpr.",
    "OOD rejected": _CAUGHT,
    "Caught %": _CAUGHT,
    "False alarms %": "The share of normal images that the threshold flags." + LOWER,
    "ID accuracy": "The share of normal images that are given their own class." + HIGHER,
    "ECE": "How far the classifier's confidence is from its accuracy." + LOWER,
    "ECE after scaling": "The same once the logits are divided by the temperature." + LOWER,
    "Temperature": "Above 1 the classifier is overconfident, and below 1 too cautious.",
    "WFC": "The spread of features within a class, against that between classes." + LOWER,
    "WFC at length 1": "The same for their directions alone." + LOWER,
    "CFC": "How far the class weights are from the class means." + LOWER,
    "Pixel AUROC": "The chance that a defect's pixel scores above any other." + HIGHER,
    "AUPRO": "The mean share of each defect's area that is found, over false positive rates up to "
    "30%." + HIGHER,
}
"""By a table's title or a column's heading. Shares are percentages."""

FIGURES = {
    "auroc_matrix.png": "A row is the normal class, and a column the class to reject. Lighter is "
    "better; dark cells are the pairs that it confuses.",
    "roc.png": "Each point is a threshold. Curves nearer the top left are better, and the dotted "
    "line keeps 95% of normal images.",
    "scores.png": "Images to the right of the dashed threshold are flagged. The less the colours "
    "overlap, the better. The pictures are examples, at their own scores.",
    "features.png": "Each dot is an image, placed near those with like features. OOD dots among "
    "normal ones are hard to detect. Long distances mean nothing.",
    "reliability.png": "On the dotted line a classifier is as confident as it is right, which is "
    "best. Below it, it is overconfident.",
    "collapse.png": "Each dot is a network. The DML paper expects higher AUROC towards the left, "
    "where features have collapsed more.",
}
"""By file name."""

HEATMAPS = "Yellow to red marks what is unusual, so normal images should show little colour."
MISTAKES = "The surest mistakes come first, each with its true class and its score."
UNUSUAL = "The most unusual come first. Any that is not normal should leave the training data."
