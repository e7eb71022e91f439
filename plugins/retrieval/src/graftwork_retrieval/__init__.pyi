from .data.layout import Judged as Judged
from .data.layout import Layout as Layout
from .data.layout import Passage as Passage
from .index.building import build_index as build_index
from .index.searching import Hit as Hit
from .index.searching import Index as Index
