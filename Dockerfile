# One image for every Trimtab process. It builds with the classic builder and with BuildKit.
FROM python:3.11-slim-bookworm AS base

# Only the lists leave this stage, so an edit elsewhere in pyproject.toml installs nothing again.
# py-rattler is large, and only fetches MongoDB for `trimtab up`.
FROM base AS lists
COPY pyproject.toml requirements.lock /lists/
RUN cd /lists && python -c "import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path('pyproject.toml').read_text()); \
pathlib.Path('build.txt').write_text('\n'.join(project['build-system']['requires'])); \
pathlib.Path('run.txt').write_text('\n'.join(\
line for line in project['project']['dependencies'] if not line.startswith('py-rattler')))"

FROM base AS tools
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_DEFAULT_TIMEOUT=120
COPY --from=lists /lists/build.txt /lists/
RUN python -m venv /tools && /tools/bin/pip install --quiet --requirement /lists/build.txt \
    && python -m venv --without-pip /opt/trimtab

# The root file system is read-only at run time, so bytecode is compiled here or at every start.
FROM tools AS dependencies
COPY --from=lists /lists/run.txt /lists/requirements.lock /lists/
RUN /tools/bin/pip --python /opt/trimtab/bin/python install --quiet --no-compile \
        --requirement /lists/run.txt --constraint /lists/requirements.lock \
    && cd /opt/trimtab/lib/*/site-packages \
    && find numpy scipy -type d -name tests -prune -exec rm -r {} + \
    && python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/trimtab/lib

FROM tools AS project
COPY . /source
RUN /tools/bin/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir /wheels /source \
    && /tools/bin/pip --python /opt/trimtab/bin/python install --quiet --no-compile --no-deps /wheels/* \
    && python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/trimtab/lib

# An annotated pod gets a static shell, which runs in an image with any libc or none.
FROM base AS shell
RUN apt-get update --quiet=2 \
    && apt-get install --quiet=2 --yes --no-install-recommends busybox-static

FROM base AS pod
COPY --from=shell /bin/busybox /busybox
COPY --from=dependencies /opt/trimtab /opt/trimtab
COPY --from=project /opt/trimtab /opt/trimtab
RUN /opt/trimtab/bin/trimtab-setup pod-files /opt/trimtab-pod /busybox

FROM base
# The public base image has no bytecode for the standard library. /volumes is for compose, since
# a new volume takes the owner of the folder that it is first mounted on.
RUN python -c "import compileall, re, sysconfig; \
compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2, rx=re.compile('/(test|idlelib|lib2to3|site-packages)/'))" \
    && useradd --uid 10001 --user-group --home-dir /var/lib/trimtab --no-create-home trimtab \
    && install -d -o trimtab -g 0 -m 775 /var/lib/trimtab /volumes/secrets /volumes/nats /volumes/reader
ENV PATH=/opt/trimtab/bin:$PATH TRIMTAB_HOME=/var/lib/trimtab PYTHONUNBUFFERED=1
WORKDIR /var/lib/trimtab
# A number, which Kubernetes can check against runAsNonRoot.
USER 10001:10001
CMD ["trimtab", "--help"]
COPY --from=dependencies /opt/trimtab /opt/trimtab
COPY --from=project /opt/trimtab /opt/trimtab
COPY --from=pod /opt/trimtab-pod /opt/trimtab-pod
