"""A pretrained network as a classifier. It needs `pip install transformers`.

mechkit classify photos/ --classifier examples/resnet.py:classifier
"""

from kornia.enhance import Normalize
from transformers import ResNetForImageClassification

import mechkit

network = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
classifier = mechkit.Classifier(
    network,
    size=224,
    channels=3,
    preprocess=Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
    classes=[name.split(",")[0] for _, name in sorted(network.config.id2label.items())],
)
