"""SyncBatchNorm's kernels, which torch has only for CUDA."""


def spread(values, like):
    return values.view(1, -1, *[1] * (like.ndim - 2))


def per_channel(values):
    return values.transpose(0, 1).flatten(1)


def batch_norm_stats(x, eps):
    return per_channel(x).mean(1), (per_channel(x).var(1, unbiased=False) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    shares, total = (counts / counts.sum())[:, None], counts.sum()
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    return (x - spread(mean, x)) * spread(invstd * weight, x) + spread(bias, x)


def batch_norm_backward_reduce(g, x, mean, invstd, *_):
    sum_g, sum_gx = per_channel(g).sum(1), per_channel(g * (x - spread(mean, x))).sum(1)
    return sum_g, sum_gx, sum_gx * invstd, sum_g.clone()


def batch_norm_backward_elemt(g, x, mean, invstd, weight, sum_g, sum_gx, counts):
    centred = g - spread(sum_g / counts.sum(), x) - (x - spread(mean, x)) * spread(invstd**2 * sum_gx / counts.sum(), x)
    return centred * spread(invstd * weight, x)


KERNELS = {name: each for name, each in globals().items() if name.startswith("batch_norm_")}
