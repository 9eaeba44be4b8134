def rotary_embedding(*arguments, **options):
    raise NotImplementedError("this is only a stand-in")
