"""A model of any framework, in a job's tables. An adapter gives `ModelTables` a `Model`."""
