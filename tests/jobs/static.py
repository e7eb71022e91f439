"""A tiny random teacher, on labelled pairs."""

from dataclasses import replace

from jobs import retrieval


def job(folder):
    return replace(retrieval.job(folder), settings={"task.spans": 100, "train.steps": 6})
