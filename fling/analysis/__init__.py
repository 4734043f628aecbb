"""From configs to a paper's tables: sweeps, reports, partitions, and the catalogue of what a config can name."""

from fling.utils.lazy import exports

_HOMES = {
    'PartitionStatistics': 'fling.analysis.partition_statistics',
    'Report': 'fling.analysis.report',
    'Sweep': 'fling.analysis.sweep',
    'catalog': 'fling.analysis.listing',
    'run_sweep': 'fling.analysis.sweep',
    'who_holds_what': 'fling.analysis.partition_statistics',
}
__all__ = list(_HOMES)
__getattr__ = exports(__name__, _HOMES)
