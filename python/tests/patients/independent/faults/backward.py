"""Mistakes that only the gradients show."""


class BackwardCountsPadding:
    """Padding keys are zero, so they add nothing to dQ until their weight overflows."""

    kind = "bwd-tail-unmasked"

    def visible_in_backward(self, call, rows, keys):
        return self.in_band(call, rows, keys)


class GroupsSummedInterleaved:
    kind = "bwd-head-reduction"

    def sum_groups(self, call, per_head):
        return per_head.reshape(call.batch, -1, call.kv_heads, *per_head.shape[2:]).sum(1)


class LastHeadOfGroupWins:
    """Each query head stores its gradient where it should add it."""

    kind = "bwd-head-reduction"

    def sum_groups(self, call, per_head):
        group = call.heads // call.kv_heads
        return per_head[:, group - 1 :: group]
