# brainbraid as a BIDS App. Build it from the repository's root; `make image` does.

# A Debian with the Python of .python-version, which the lock file is for.
ARG BASE_IMAGE=python:3.14-slim-bookworm
# An image to take FreeSurfer from, such as freesurfer/freesurfer:7.4.1. The default has none to give.
ARG FREESURFER_IMAGE=${BASE_IMAGE}

FROM ${FREESURFER_IMAGE} AS freesurfer
RUN mkdir -p /usr/local/freesurfer

# `--build-context wheels=DIR` puts a folder of wheels in this stage's place.
FROM scratch AS wheels
COPY LICENSE /

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/brainbraid
ENV PATH=/opt/brainbraid/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# cpu or cuda. The CPU build of torch comes from the folder of wheels or from the extra index.
ARG TORCH=cpu
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
COPY containers/requirements.txt /source/
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=certificates \
    case "$TORCH" in \
        cpu) sed -i -E '/^(nvidia-|cuda-|triton=)/d; s/^torch==[^ ]+/&+cpu/' /source/requirements.txt ;; \
        cuda) ;; \
        *) echo "TORCH must be cpu or cuda, not $TORCH" >&2; exit 64 ;; \
    esac \
    && { [ ! -s /run/secrets/certificates ] || export PIP_CERT=/run/secrets/certificates; } \
    && { [ "$TORCH" = cuda ] || export PIP_FIND_LINKS=/wheels; } \
    && pip install --no-deps --requirement /source/requirements.txt \
    && rm -rf /opt/brainbraid/lib/*/site-packages/torch/include /opt/brainbraid/lib/*/site-packages/torch/test
COPY pyproject.toml README.md LICENSE /source/
COPY models /source/models
COPY workflows /source/workflows
COPY pipeline /source/pipeline
RUN --mount=type=secret,id=certificates \
    { [ ! -s /run/secrets/certificates ] || export PIP_CERT=/run/secrets/certificates; } \
    && pip install --no-deps /source \
    && pip check

FROM ${BASE_IMAGE}
ARG FREESURFER_DIR=/usr/local/freesurfer
COPY --from=freesurfer ${FREESURFER_DIR}/ /usr/local/freesurfer/
RUN if [ -e /usr/local/freesurfer/bin/recon-all ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends bc binutils libglu1-mesa libgomp1 libxmu6 perl procps tcsh xxd \
        && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --create-home --uid 1000 brainbraid
COPY --from=build /opt/brainbraid /opt/brainbraid
ENV PATH=/opt/brainbraid/bin:/usr/local/freesurfer/bin:/usr/local/freesurfer/mni/bin:$PATH \
    LANG=C.UTF-8 \
    PYTHONNOUSERSITE=1 \
    FREESURFER_HOME=/usr/local/freesurfer \
    FREESURFER=/usr/local/freesurfer \
    MNI_DIR=/usr/local/freesurfer/mni \
    MINC_BIN_DIR=/usr/local/freesurfer/mni/bin \
    MINC_LIB_DIR=/usr/local/freesurfer/mni/lib \
    MNI_DATAPATH=/usr/local/freesurfer/mni/data \
    PERL5LIB=/usr/local/freesurfer/mni/share/perl5
LABEL org.opencontainers.image.title=brainbraid org.opencontainers.image.licenses=Apache-2.0
USER brainbraid
WORKDIR /home/brainbraid
ENTRYPOINT ["brainbraid"]
