"""Give each recipient a distinct copy, and trace a leak. Usage: python examples/tracing.py IMAGE"""

import sys

import stegacli

RECIPIENTS = ("agency", "printer", "magazine")


def main(image_path: str) -> None:
    sign_result = stegacli.sign(image_path, "© 2027 Example Studio", "copies/", recipients=RECIPIENTS)
    print(f"The copies are at {sign_result.mark_psnr:.1f} dB.")

    leaked_pixels = stegacli.treat(str(sign_result.copies[1].output), "half", "mirror", "jpeg_60")

    verify_result = stegacli.verify(leaked_pixels, export_receipt="leak.receipt")
    if not verify_result.verified:
        sys.exit(f"{verify_result.reason}\n{verify_result.hint}")

    # Anyone can repeat the check, with the receipt and the address that you have published.
    (trace,) = stegacli.verify(
        leaked_pixels, receipt="leak.receipt", signer=stegacli.Key.personal().address
    ).traces
    print("The leak was made from the copy for the", trace.recipient)


if __name__ == "__main__":
    main(sys.argv[1])
