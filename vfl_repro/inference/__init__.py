"""What leaks: labels to a client, features to the server, and membership from predictions."""

from vfl_repro.support.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "architectures": ["OwnArchitecture", "SummedModel"],
        "labels.view": ["ClientView", "Guess", "KnownLabels", "LabelAttack"],
        "labels.attacks": [
            "Axes",
            "Clusters",
            "Completion",
            "Direction",
            "EmbeddingClusters",
            "Embeddings",
            "Mixture",
            "Norm",
            "Pursuit",
            "SelfTraining",
            "Sign",
        ],
        "features.view": ["FeatureAttack", "ServerView", "SideKnowledge"],
        "features.attacks": ["Decoder", "Inversion", "UnSplit"],
        "defenses.base": ["Guarantee", "InferenceDefense"],
        "defenses.embeddings": ["ClientVotes", "EmbeddingNoise", "NarrowEmbedding"],
        "defenses.labels": ["IsotropicNoise", "LabelDP", "Marvell", "MaxNorm", "NoGradients"],
        "defenses.overfitting": ["EarlyStopping", "WeightDecay"],
        "defenses.penalties": ["Bottleneck", "DistanceCorrelation"],
    },
)
