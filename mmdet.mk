# MMDetection's models need a compiled mmcv, which stops at Python 3.12. So the tests build an environment for
# MMDetection alone, as a user would have one, and run pytest from .venv against it. It needs micromamba.
MMDET_ENV ?= .venv-mmdet
MMDET_PYTHON := $(abspath $(MMDET_ENV))/bin/python

.PHONY: test-mmdet

test-mmdet: setup $(MMDET_ENV)/.installed
	MMDET_PYTHON="$(MMDET_PYTHON)" $(BIN)/pytest -m mmdet

# OneDL's maintained forks of mmdet and mmengine replace the originals, which do not run on this mmcv and torch.
$(MMDET_ENV)/.installed: mmdet.mk
	micromamba create --yes --quiet --prefix "$(abspath $(MMDET_ENV))" --override-channels --channel conda-forge \
		python=3.11 pip 'mmcv=2.2.0=cpu*' 'torchvision=*=cpu*'
	micromamba remove --yes --quiet --prefix "$(abspath $(MMDET_ENV))" --force mmengine
	"$(MMDET_PYTHON)" -m pip install --quiet 'onedl-mmdetection>=3.5.1' 'onedl-mmengine>=0.10.12'
	touch $@
