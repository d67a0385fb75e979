"""The figures and the table of *The High Line*, at the paper's sizes."""

from hdline.figures.adagrad import figure1, figure3, figure4, table1
from hdline.figures.line_search import figure2, figure5
from hdline.figures.multi_pass import figure6
from hdline.figures.page import Page

FIGURES = {
    "figure1": figure1,
    "figure2": figure2,
    "figure3": figure3,
    "figure4": figure4,
    "figure5": figure5,
    "figure6": figure6,
}

__all__ = ["FIGURES", "Page", "table1"]
