"""Fills in what the records of a format 2 log lack, before the codec reads them. Those of format 1 lack it too."""


def rewrite(record: object) -> None:
    """Changes a record in place."""
    if not isinstance(record, dict) or record.get("event") != "Trace":
        return
    # Only the name said which method of Keras had made a trace, as "fit/one_step" does.
    method, slash, _ = str(record.get("function")).partition("/")
    if slash:
        record["keras_method"] = method
