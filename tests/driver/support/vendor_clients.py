"""The vendors' own clients: to make a KMIP key, and to check the stubs of Azure and IBM."""

import sys


def kmip(folder, host):
    from kmip.core.enums import CryptographicAlgorithm, CryptographicUsageMask
    from kmip.pie.client import ProxyKmipClient

    files = {"cert": f"{folder}/lab.crt", "key": f"{folder}/lab.key", "ca": f"{folder}/kmip.crt"}
    with ProxyKmipClient(host, 5696, **files) as client:
        uses = [CryptographicUsageMask.ENCRYPT, CryptographicUsageMask.DECRYPT]
        key = client.create(CryptographicAlgorithm.AES, 256, cryptographic_usage_mask=uses)
        client.activate(key)
        print(key)


def azure(bundle, name):
    """Prints a secret, and takes another through its whole life."""
    from azure.core.exceptions import ResourceNotFoundError
    from azure.identity import CertificateCredential
    from azure.keyvault.secrets import SecretClient

    credential = CertificateCredential("tenant", "client", bundle)
    client = SecretClient("https://lab.vault.azure.net", credential, api_version="7.6")
    client.set_secret("own", "value")
    assert client.get_secret("own").value == "value"
    client.begin_delete_secret("own")
    try:
        client.get_secret("own")
        sys.exit("a deleted secret is served")
    except ResourceNotFoundError:
        print(client.get_secret(name).value)


def ibm(name, ciphertext):
    """Prints an unwrapped passphrase, and wraps it again."""
    import json

    from ibm_cloud_sdk_core.authenticators import IAMAuthenticator
    from keyprotect.ibm_key_protect_api_v2 import IbmKeyProtectApiV2

    client = IbmKeyProtectApiV2(IAMAuthenticator("api-key"))

    def call(action, **fields):
        body = {f"key_action_{action}_body": json.dumps({**fields, "aad": [name]}).encode()}
        return getattr(client, f"{action}_key")(id="root-key", bluemix_instance="instance", **body).get_result()

    secret = call("unwrap", ciphertext=ciphertext)["plaintext"]
    assert call("unwrap", ciphertext=call("wrap", plaintext=secret)["ciphertext"])["plaintext"] == secret
    print(secret)


{"kmip": kmip, "azure": azure, "ibm": ibm}[sys.argv[1]](*sys.argv[2:])
