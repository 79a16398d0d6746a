"""A receipt as results show it."""

from dataclasses import dataclass

from stegacli.schemes.fingerprint.statement import Receipt


@dataclass(frozen=True)
class ReceiptFields:
    id: str  # the hash of the statement; publishing it proves that the receipt existed on that date
    text: str
    recipient: str | None
    work: str  # the source's file name
    date: str
    signer: str

    @staticmethod
    def from_receipt(receipt: Receipt) -> "ReceiptFields":
        statement = receipt.statement
        return ReceiptFields(
            id=receipt.seed.hex(),
            text=statement.text,
            recipient=statement.recipient,
            work=statement.name,
            date=statement.date,
            signer=statement.signer,
        )
