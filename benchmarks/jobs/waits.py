from benchmarks import waiting

job = waiting.waiting_job("256 waits of 20 ms in flight, on threads")
waiting.add_thread_loaders(job, lambda item: waiting.SECONDS)
