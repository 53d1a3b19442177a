"""What leaks at the cut layer: labels to a client, and features to the server."""

from vfl_repro.support.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "architectures": ["OwnArchitecture", "SummedModel"],
        "labels.view": ["ClientView", "Guess", "KnownLabels", "LabelAttack"],
        "labels.gradients": ["Axes", "Clusters", "Direction", "Norm", "Sign"],
        "labels.embeddings": ["Completion", "EmbeddingClusters", "Embeddings"],
        "features.view": ["FeatureAttack", "ServerView", "SideKnowledge"],
        "features.decoder": ["Decoder"],
        "features.inversion": ["Inversion", "UnSplit"],
        "defenses.base": ["Guarantee", "InferenceDefense"],
        "defenses.embedding_noise": ["EmbeddingNoise"],
        "defenses.gradient_noise": ["IsotropicNoise", "MaxNorm"],
        "defenses.label_dp": ["LabelDP"],
        "defenses.marvell": ["Marvell"],
        "defenses.no_gradients": ["NoGradients"],
        "defenses.penalties": ["Bottleneck", "DistanceCorrelation"],
        "defenses.small_messages": ["ClientVotes", "NarrowEmbedding"],
    },
)
