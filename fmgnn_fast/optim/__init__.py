"""geoopt's Riemannian optimisers, with each row's update in one kernel. See docs/optim.md."""

from fmgnn_fast.optim._optimizers import RiemannianAdam, RiemannianSGD

__all__ = ["RiemannianAdam", "RiemannianSGD"]
