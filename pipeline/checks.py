"""Two names of `pipeline.config.checks`, until their last importers have moved there."""

from pipeline.config.checks import check_choice, token_count

__all__ = ["check_choice", "token_count"]
