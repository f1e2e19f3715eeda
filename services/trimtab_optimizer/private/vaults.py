"""Moved."""
# ruff: noqa
from trimtab_optimizer.secrets.stores import ClusterSecretStore as ClusterVault
from trimtab_optimizer.secrets.stores import FolderSecretStore as FolderVault
from trimtab_optimizer.secrets.stores import SecretStore as Vault
