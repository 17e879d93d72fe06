"""The architecture of a numeric model. It is stored in config.json, under the aliases of its fields."""

from pydantic import Field

from t2t_mtl.data.features.numeric_schema import AliasedModel, NumericSchema


class NumericModelConfig(AliasedModel):
    feature_schema: NumericSchema = Field(alias="features")
    shared_layer_count: int | None = Field(alias="depth")
    """0 if the tasks share nothing, and None for a user's `shared_module`."""
    shared_output_size: int = Field(alias="width")
    """0 if the tasks share nothing."""
    prior_std: float = Field(alias="prior")
    """The standard deviation of the Gaussian prior on the heads' coefficients."""
    reference_row_count: int = Field(alias="reference_rows")
    inherited_anchor_name: str | None = Field(None, alias="anchor", exclude_if=lambda name: name is None)
    """The anchor task of the model that this one continues, which a larger task must not replace."""

    @property
    def has_custom_shared_module(self) -> bool:
        return self.shared_layer_count is None

    @property
    def anchor_task_name(self) -> str | None:
        """The largest regression task, if the shared module has one output.

        That output enters the anchor task's prediction with the coefficient 1, which identifies its scale.
        """
        if self.inherited_anchor_name:
            return self.inherited_anchor_name
        tasks = self.feature_schema.tasks
        regression_names = [name for name, task_schema in tasks.items() if not task_schema.classes]
        if not regression_names or self.shared_output_size != 1:
            return None
        return max(regression_names, key=lambda name: tasks[name].row_count)
