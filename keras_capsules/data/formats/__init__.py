"""From one file to one sample."""

from keras_capsules.data.formats._dicom import Series, is_dicom, series_among
from keras_capsules.data.formats._reading import Header, header, read_image, read_sample
from keras_capsules.data.formats._scan import Encoded, UnreadableImageError
