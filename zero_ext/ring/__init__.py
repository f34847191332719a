"""The ring: a data-parallel engine for any module with lists of layers, in which each layer has one owner.

For each call, either the batch goes to a layer's owner, or the owner's weights come to the batch.

stack     A list of repeated layers.
stage     A place in the ring. Layer n belongs to stage n modulo the stages, whose rank is the layer's *owner*.
replica   One of the rings of a job. The ranks that have the same stage are a layer's *holders*.
caller    The rank whose batch it is.
outer     What belongs to no single layer, such as the embedding and the head. Every rank holds it.
flat      The weights of one layer that have one dtype, end to end in one tensor.
round     One vote of all ranks on what they want next, and the work that wins it.
chain     The calls of consecutive layers that a caller has recorded and not yet run.
wave      All callers' chains on their way from owner to owner.
visit     A run of a layer on its caller, with weights that the owner has lent.
"""
