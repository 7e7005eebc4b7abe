"""Complete a knowledge graph with RotH, in the training loop of PyG's `KGEModel`.

The graph is a family tree. Some parents are held out, and follow from the facts about children.
"""

import torch

from fmgnn_fast.nn import RotH

torch.manual_seed(0)
PARENT, CHILD = 0, 1
people = (1 + torch.randperm(242)).tolist()
parents = [(person, PARENT, person // 3) for person in people]
children = [(person // 3, CHILD, person) for person in people]
train, test = torch.tensor(parents[40:] + children), torch.tensor(parents[:40])

model = RotH(num_nodes=243, num_relations=2, hidden_channels=16)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = model.loader(*train.T, batch_size=128, shuffle=True)

for _ in range(40):
    for heads, relations, tails in loader:
        optimizer.zero_grad()
        model.softmax_loss(heads, relations, tails).backward()  # or PyG's `model.loss`
        optimizer.step()

heads, relations, tails = test.T
_, guesses = model.top_tails(heads[:1], relations[:1], 3)
print(f"The fact {test[0].tolist()} was held out. The likeliest tails are {guesses[0].tolist()}.")
_, _, hits = model.test(heads, relations, tails, batch_size=1000, k=3, log=False)
print(f"Hits@3 on all held-out facts: {hits:.3f}")
