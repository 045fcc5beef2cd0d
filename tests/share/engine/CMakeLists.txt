sluice_test(engine USES sluice_share_engine fake_driver)
# The engine finds the driver's functions by name.
set_target_properties(engine_test PROPERTIES ENABLE_EXPORTS ON)
