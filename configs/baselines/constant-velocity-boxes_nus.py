# The true boxes of the present frame repeat their last step.
_base_ = ["./static-boxes_nus.py"]
model = dict(type="ConstantVelocityBoxes")
