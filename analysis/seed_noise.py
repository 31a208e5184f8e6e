"""The standard deviation of each novel class's AP50 over seeds, which sample different shots.

Usage: python analysis/seed_noise.py [STUDY_OR_DIR]
"""

import sys

import fsodbench

scores = fsodbench.load_results(sys.argv[1] if len(sys.argv) > 1 else "voc-laptop", table="class_scores")
novel = scores.query("group == 'novel' and metric == 'ap50' and size == 'all'")
deviation = 100 * novel.groupby(["split", "shots", "class", "method"])["value"].std()
print("Standard deviation of AP50 over seeds, in points")
print(deviation.dropna().unstack("method").round(1).to_string(na_rep="-"))  # NaN with one seed.
