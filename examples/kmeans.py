"""k-means. On a GPU the distances stay in registers, and only each point's cluster is stored."""

import torch

import cutlass_fuse as cf


@cf.fuse
def nearest(points, centroids):
    # A point's own norm is the same for every centroid, so it is left out.
    return (centroids.float().square().sum(-1) - 2 * (points @ centroids.T)).argmin(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
count, clusters, features = 8192, 32, 64
truth = torch.arange(count, device=device) % clusters
centres = torch.randn(clusters, features, device=device)
points = (centres[truth] + torch.randn(count, features, device=device) / 2).bfloat16()

centroids = points[:clusters]
for _ in range(5):
    labels = nearest(points, centroids)
    sums = torch.zeros_like(centres).index_add_(0, labels, points.float())
    centroids = (sums / labels.bincount(minlength=clusters).clamp(min=1)[:, None]).bfloat16()

print(nearest.plan(points, centroids))
print(f"share of points in their true cluster: {(labels == truth).float().mean():.3f}")
