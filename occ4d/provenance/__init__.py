"""What a checkpoint, a directory of forecasts or a result was made from."""
