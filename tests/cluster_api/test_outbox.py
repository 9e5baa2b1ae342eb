from cluster_api.outbox import Outbox


async def test_large_items_never_add_up_to_one_message_and_keep_their_order():
    outbox = Outbox[int]()
    for megabytes in (400, 1, 2, 400, 20, 20, 3):
        outbox.put(megabytes)
    outbox.close()
    batches = [batch async for batch in outbox.batches(lambda megabytes: megabytes << 20)]
    assert batches == [[400], [1, 2], [400], [20], [20, 3]]
