"""Each method's novel AP50 on large objects minus that on small objects, over seeds.

Usage: python analysis/gap_by_size.py [STUDY_OR_DIR]
"""

import sys

import fsodbench

scores = fsodbench.load_results(sys.argv[1] if len(sys.argv) > 1 else "voc-laptop")
novel = scores.query("group == 'novel' and metric == 'ap50'")
by_size = novel.pivot(index=["method", "split", "shots", "seed"], columns="size", values="value")
gap = 100 * (by_size["large"] - by_size["small"])
print("Novel AP50 on large objects minus small ones, in points")
print(gap.groupby(["method", "split", "shots"]).agg(["mean", "min", "max", "count"]).round(1))
