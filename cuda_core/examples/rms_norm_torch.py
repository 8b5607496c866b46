"""Train a small compiled torch model with the RMSNorm of rms_norm.py, beside the same model with torch's own."""

import torch
from rms_norm import rms_norm


class Model(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(16, 64), torch.nn.Linear(64, 1)
        self.weight, self.norm = torch.nn.Parameter(torch.ones(64)), norm

    def forward(self, x):
        return self.last(self.norm(self.first(x).tanh(), self.weight, 1e-6))


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    torch.manual_seed(1)
    for rows in range(200, 220):
        x = torch.randn(rows, 16, device="cuda")
        loss = (model(x) - x.mean(dim=1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, list(model.parameters())


ours = train(torch.compile(Model(rms_norm).cuda(), fullgraph=True, dynamic=True))
theirs = train(Model(lambda x, w, epsilon: torch.nn.functional.rms_norm(x, w.shape, w, epsilon)).cuda())
torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
print(f"The loss went from {ours[0][0]:.3f} to {ours[0][-1]:.3f}, as it does with torch's RMSNorm.")
