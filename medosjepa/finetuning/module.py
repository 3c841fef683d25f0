"""MedOS as the training loop sees it: from a batch to the heads' input, and on to the loss."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.compute.distributed import all_gather_rows
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.finetuning.data.augmentation import Augmentation
from medosjepa.finetuning.data.stretches import draw_stretches
from medosjepa.finetuning.data.training_set import FinetuneBatch, TrainingSet
from medosjepa.finetuning.loss import heatmap_loss, label_terms, world_terms
from medosjepa.mcjepa.frame_features import FrameFeatures, appearance_of, frame_features, motion_of
from medosjepa.medos.memory import LeakyMemory
from medosjepa.medos.model import MedOS
from medosjepa.medos.network import Inputs, Observation

_SALIENCE_WEIGHT = 100.0  # as in pretraining


class FinetuneModule(nn.Module):
    """The trainable modules of a MedOS, with its loss and the state that a checkpoint must keep."""

    bank: Tensor  # (N, C): the features of every training sample
    best_score: Tensor  # a scalar: the best validation score so far

    def __init__(self, medos: MedOS, data: TrainingSet, config: FinetuneConfig) -> None:
        super().__init__()
        # The optimiser clips each top-level module by itself, so they are registered one by one.
        for name, module in medos.named_children():
            if name != "backbone" or not config.freeze:
                self.add_module(name, module)
        medos.backbone.requires_grad_(False)
        medos.backbone.encoder.requires_grad_(not config.freeze)
        medos.backbone.encoder.recompute = config.recompute
        if medos.system2:  # it has been trained already, and is here only to be in the checkpoint
            medos.system2.requires_grad_(False)
        self._parts = [medos]  # the list keeps nn.Module from registering the whole model too
        self._data = data
        self._config = config
        # When the backbone is trained too, only the present frames pass through it. The history
        # comes from this memory bank of each sample's features as they were when last drawn.
        bank = data.visual if config.freeze else data.visual.clone()
        self.register_buffer("bank", bank, persistent=not config.freeze)
        self.register_buffer("best_score", torch.tensor(-torch.inf))
        memory = medos.new_memory()
        assert isinstance(memory, LeakyMemory)
        self._memory = memory

    def losses(self, batch: FinetuneBatch, progress: float) -> dict[str, Tensor]:
        """Every scalar term of one batch, and their weighted sum as `loss`."""
        medos = self._parts[0]
        data = self._data
        config = self._config
        rows = batch.rows
        count = len(rows)
        boxes = data.boxes[rows]
        terms = {}
        if config.freeze:
            features = self._cached(batch)
        else:
            augmentation = Augmentation.draw(batch.rng, count)
            features = self._encoded(batch, augmentation)
            boxes = augmentation.boxes(boxes)
            if features.salience is not None:
                # This keeps the ViT from moving away from under its salience head.
                before = augmentation.maps(batch.stored["salience"][:count, None])[:, 0]
                error = F.mse_loss(features.salience[:count], before)
                terms["salience"] = _SALIENCE_WEIGHT * error

        outputs = medos.head_outputs(self._observation(batch, features[:count]))
        terms |= label_terms(medos, outputs.readouts, data, rows)
        if outputs.heatmap is not None:
            terms["heatmap_loss"] = heatmap_loss(outputs.heatmap, boxes)
        # This is a Gaussian prior on the linear read-outs, so it matters less with more labels.
        penalties = [
            readout.get_parameter("direct.weight").square().sum() / data.counts[head]  # type: ignore[index]
            for head, readout in medos.readouts.items()
        ]
        if penalties:
            terms["direct_penalty"] = config.direct_penalty * torch.stack(penalties).sum()
        weighted = list(terms.values())
        if outputs.state is not None and outputs.world_action is not None:
            before = medos.state_of(features[count:])
            moves = outputs.world_action.masked_fill(~data.follows[rows, None], torch.nan)
            terms |= world_terms(medos, before, outputs.state, moves, batch.state_shifts)
            weighted += [
                terms["world_prediction"],
                config.beta * terms["world_representation"],
                config.inverse_dynamics * terms["inverse_dynamics"],
            ]
        return {"loss": torch.stack(weighted).sum(), **terms}

    def _cached(self, batch: FinetuneBatch) -> FrameFeatures:
        """The features of the samples, and then of their partners if the world model needs them."""
        rows = torch.cat([batch.rows, batch.partner_rows]) if self._parts[0].world else batch.rows
        data = self._data
        stored = {"patches": data.own_motion[rows, :0]}  # only a world model reads those
        stored |= {name: values.float() for name, values in batch.stored.items()}
        return FrameFeatures(data.visual[rows], own_motion=data.own_motion[rows], **stored)

    def _encoded(self, batch: FinetuneBatch, augmentation: Augmentation) -> FrameFeatures:
        """The features of the samples and then of their partners, with the flow between them."""
        backbone = self._parts[0].backbone
        if backbone.config.salience:
            backbone.salience_head.eval()  # it is not trained, and so keeps its statistics
        count = len(batch.rows)
        present, before = (batch.stored["pixels"].permute(0, 3, 1, 2) / 255).chunk(2)
        images = augmentation.pairs(before, present, batch.rng)
        features = frame_features(backbone, images, self._data.follows[batch.rows].repeat(2), count)
        self._remember(batch.rows, features.visual[count:])
        return features[torch.arange(2 * count, device=images.device).roll(count)]

    def _remember(self, rows: Tensor, values: Tensor) -> None:
        """Write every rank's features into the memory bank."""
        all_rows = all_gather_rows(rows)
        # Of a row that was drawn twice, the first draw is kept, whichever write comes last.
        first_draws = (all_rows[:, None] == all_rows).byte().argmax(1)
        self.bank[all_rows] = all_gather_rows(values.detach())[first_draws]

    def _observation(self, batch: FinetuneBatch, present: FrameFeatures) -> Observation:
        """The heads' input: the present features, with a past from the memory bank."""
        data = self._data
        rows = batch.rows
        moves = data.moves[batch.partner_rows].masked_fill(~data.follows[rows, None], torch.nan)
        stretches = draw_stretches(data, rows, batch.rng)
        drawn = F.embedding(stretches.rows, self.bank)
        recall = self._memory.estimate(present.visual, drawn, stretches.ages, stretches.counts)
        # A single picture has no flow.
        motion = motion_of(recall.visual) * ~stretches.is_single[:, None, None]
        recall = replace(recall, visual=torch.cat([appearance_of(recall.visual), motion], 2))
        return Observation(present, recall, data.times[rows], Inputs._make([*batch.inputs, moves]))
